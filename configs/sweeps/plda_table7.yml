# The PLDA paper's Table 7: Synthia to Cityscapes.
variants:
  mic: {config: ../mic/synthia2cs_mic.py}
  mic+plda: {config: ../plda/synthia2cs_mic.py}
  daformer: {config: ../baselines/synthia2cs_daformer.py}
  hrda: {config: ../baselines/synthia2cs_hrda.py}
seeds: [0, 1, 2]
report: true
