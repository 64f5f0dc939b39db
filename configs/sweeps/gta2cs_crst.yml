# The CRST paper's variants.
variants:
  cbst: {config: ../crst/gta2cs_cbst.py}
  mrl2: {config: ../crst/gta2cs_mrl2.py, source_stage_from: cbst}
  mrent: {config: ../crst/gta2cs_mrent.py, source_stage_from: cbst}
  mrkld: {config: ../crst/gta2cs_mrkld.py, source_stage_from: cbst}
  lrent: {config: ../crst/gta2cs_lrent.py, source_stage_from: cbst}
  mrkld_lrent: {config: ../crst/gta2cs_mrkld_lrent.py, source_stage_from: cbst}
seeds: [0, 1, 2]
