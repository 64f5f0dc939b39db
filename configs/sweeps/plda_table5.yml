# The PLDA paper's Table 5: GTA to Cityscapes.
variants:
  mic: {config: ../mic/gta2cs_mic.py}
  mic+plda: {config: ../plda/gta2cs_mic.py}
  daformer: {config: ../baselines/gta2cs_daformer.py}
  hrda: {config: ../baselines/gta2cs_hrda.py}
seeds: [0, 1, 2]
report: true
