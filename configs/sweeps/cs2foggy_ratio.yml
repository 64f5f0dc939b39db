# PLDA's ratio. At 0 the student trains as under MIC.
config: ../plda/cs2foggy_mic.py
vary:
  model.plda.ratio: [0, 0.1, 0.2, 0.3, 0.4, 0.5]
seeds: [0, 1, 2]
