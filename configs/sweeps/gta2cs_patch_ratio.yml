# The share of patches that MIC hides. The first is the paper's choice.
config: ../mic/gta2cs_mic.py
vary:
  model.terms.masked.ratio: [0.7, 0.3, 0.5, 0.9]
seeds: [0, 1, 2]
