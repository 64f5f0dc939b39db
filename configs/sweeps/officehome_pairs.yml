# MIC and SDAT, with and without PLDA, on Office-Home's 12 pairs.
variants:
  mic: {config: ../mic/officehome_mic.py}
  mic+plda: {config: ../plda/officehome_mic.py}
  sdat: {config: ../baselines/officehome_sdat.py}
  sdat+plda: {config: ../plda/officehome_sdat.py}
settings:
  Art_to_Clipart: {source_domain: Art, target_domain: Clipart}
  Art_to_Product: {source_domain: Art, target_domain: Product}
  Art_to_Real_World: {source_domain: Art, target_domain: Real_World}
  Clipart_to_Art: {source_domain: Clipart, target_domain: Art}
  Clipart_to_Product: {source_domain: Clipart, target_domain: Product}
  Clipart_to_Real_World: {source_domain: Clipart, target_domain: Real_World}
  Product_to_Art: {source_domain: Product, target_domain: Art}
  Product_to_Clipart: {source_domain: Product, target_domain: Clipart}
  Product_to_Real_World: {source_domain: Product, target_domain: Real_World}
  Real_World_to_Art: {source_domain: Real_World, target_domain: Art}
  Real_World_to_Clipart: {source_domain: Real_World, target_domain: Clipart}
  Real_World_to_Product: {source_domain: Real_World, target_domain: Product}
seeds: [0, 1, 2]
