# The PLDA paper's Table 4: Mix-Office-Home. The paper doesn't say which mixes it took. These are all.
variants:
  mic: {config: ../mic/mix_officehome_mic.py}
  mic+plda: {config: ../plda/mix_officehome_mic.py}
settings:
  Art_to_Clipart+Product: {source_domain: Art, target_domain: [Clipart, Product]}
  Art_to_Clipart+Real_World: {source_domain: Art, target_domain: [Clipart, Real_World]}
  Art_to_Product+Real_World: {source_domain: Art, target_domain: [Product, Real_World]}
  Clipart_to_Art+Product: {source_domain: Clipart, target_domain: [Art, Product]}
  Clipart_to_Art+Real_World: {source_domain: Clipart, target_domain: [Art, Real_World]}
  Clipart_to_Product+Real_World: {source_domain: Clipart, target_domain: [Product, Real_World]}
  Product_to_Art+Clipart: {source_domain: Product, target_domain: [Art, Clipart]}
  Product_to_Art+Real_World: {source_domain: Product, target_domain: [Art, Real_World]}
  Product_to_Clipart+Real_World: {source_domain: Product, target_domain: [Clipart, Real_World]}
  Real_World_to_Art+Clipart: {source_domain: Real_World, target_domain: [Art, Clipart]}
  Real_World_to_Art+Product: {source_domain: Real_World, target_domain: [Art, Product]}
  Real_World_to_Clipart+Product: {source_domain: Real_World, target_domain: [Clipart, Product]}
seeds: [0, 1, 2]
report: true
