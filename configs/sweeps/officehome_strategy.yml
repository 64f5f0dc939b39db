# PLDA's strategies on the paper's three pairs.
config: ../plda/officehome_mic.py
variants:
  baseline: {model.plda.ratio: 0}
  random: {model.plda.strategy: random}
  task_related: {model.plda.strategy: task_related}
  set_private: {model.plda.strategy: set_private}
  guided: {model.plda.strategy: guided}
settings:
  Product_to_Art: {source_domain: Product, target_domain: Art}
  Art_to_Clipart: {source_domain: Art, target_domain: Clipart}
  Product_to_Real_World: {source_domain: Product, target_domain: Real_World}
seeds: [0, 1, 2]
