# The PLDA paper's Table 3: DomainNet.
extends: domainnet_pairs.yml
variants:
  cdan: {config: ../baselines/domainnet_cdan.py}
  sdat: {config: ../baselines/domainnet_sdat.py}
settings:
  infograph_to_sketch: None  # the paper leaves it out: MIC diverged there
report: true
