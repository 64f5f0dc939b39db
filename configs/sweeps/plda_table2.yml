# The PLDA paper's Table 2: VisDA-2017.
variants:
  mic: {config: ../mic/visda_mic.py}
  mic+plda: {config: ../plda/visda_mic.py}
  source_only: {config: ../baselines/visda_source_only.py}
  cdan: {config: ../baselines/visda_cdan.py}
  mcc: {config: ../baselines/visda_mcc.py}
  sdat: {config: ../baselines/visda_sdat.py}
seeds: [0, 1, 2]
report: true
