# PLDA's ratio, on the paper's pair.
config: ../plda/officehome_mic.py
options: {source_domain: Product, target_domain: Art}
vary:
  model.plda.ratio: [0, 0.1, 0.2, 0.3, 0.4, 0.5]
seeds: [0, 1, 2]
