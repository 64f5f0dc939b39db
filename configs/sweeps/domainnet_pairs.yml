# MIC with and without PLDA, on DomainNet's 20 pairs.
variants:
  mic: {config: ../mic/domainnet_mic.py}
  mic+plda: {config: ../plda/domainnet_mic.py}
settings:
  clipart_to_sketch: {source_domain: clipart, target_domain: sketch}
  clipart_to_painting: {source_domain: clipart, target_domain: painting}
  clipart_to_real: {source_domain: clipart, target_domain: real}
  clipart_to_infograph: {source_domain: clipart, target_domain: infograph}
  sketch_to_clipart: {source_domain: sketch, target_domain: clipart}
  sketch_to_painting: {source_domain: sketch, target_domain: painting}
  sketch_to_real: {source_domain: sketch, target_domain: real}
  sketch_to_infograph: {source_domain: sketch, target_domain: infograph}
  painting_to_clipart: {source_domain: painting, target_domain: clipart}
  painting_to_sketch: {source_domain: painting, target_domain: sketch}
  painting_to_real: {source_domain: painting, target_domain: real}
  painting_to_infograph: {source_domain: painting, target_domain: infograph}
  real_to_clipart: {source_domain: real, target_domain: clipart}
  real_to_sketch: {source_domain: real, target_domain: sketch}
  real_to_painting: {source_domain: real, target_domain: painting}
  real_to_infograph: {source_domain: real, target_domain: infograph}
  infograph_to_clipart: {source_domain: infograph, target_domain: clipart}
  infograph_to_sketch: {source_domain: infograph, target_domain: sketch}
  infograph_to_painting: {source_domain: infograph, target_domain: painting}
  infograph_to_real: {source_domain: infograph, target_domain: real}
seeds: [0, 1, 2]
