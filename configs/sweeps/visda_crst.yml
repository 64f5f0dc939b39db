# The CRST paper's variants.
variants:
  cbst: {config: ../crst/visda_cbst.py}
  mrl2: {config: ../crst/visda_mrl2.py, source_stage_from: cbst}
  mrent: {config: ../crst/visda_mrent.py, source_stage_from: cbst}
  mrkld: {config: ../crst/visda_mrkld.py, source_stage_from: cbst}
  lrent: {config: ../crst/visda_lrent.py, source_stage_from: cbst}
  mrkld_lrent: {config: ../crst/visda_mrkld_lrent.py, source_stage_from: cbst}
seeds: [0, 1, 2]
