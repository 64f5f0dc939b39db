# The PLDA paper's Table 1: Office-Home.
extends: officehome_pairs.yml
variants:
  fixmatch: {config: ../baselines/officehome_fixmatch.py}
  fixmatch+plda: {config: ../plda/officehome_fixmatch.py}
  source_only: {config: ../baselines/officehome_source_only.py}
  cdan: {config: ../baselines/officehome_cdan.py}
  mcc: {config: ../baselines/officehome_mcc.py}
report: true
