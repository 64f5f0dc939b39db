# The PLDA paper's Table 6: Cityscapes to Foggy Cityscapes.
variants:
  mic: {config: ../mic/cs2foggy_mic.py}
  mic+plda: {config: ../plda/cs2foggy_mic.py}
  sada: {config: ../baselines/cs2foggy_sada.py}
seeds: [0, 1, 2]
report: true
