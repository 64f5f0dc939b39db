# The CRST paper's variants.
variants:
  cbst: {config: ../crst/gta2cs_resnet38_cbst.py}
  mrl2: {config: ../crst/gta2cs_resnet38_mrl2.py, source_stage_from: cbst}
  mrent: {config: ../crst/gta2cs_resnet38_mrent.py, source_stage_from: cbst}
  mrkld: {config: ../crst/gta2cs_resnet38_mrkld.py, source_stage_from: cbst}
  lrent: {config: ../crst/gta2cs_resnet38_lrent.py, source_stage_from: cbst}
  mrkld_lrent: {config: ../crst/gta2cs_resnet38_mrkld_lrent.py, source_stage_from: cbst}
  mrkld_sp: {config: ../crst/gta2cs_resnet38_mrkld_sp.py, source_stage_from: cbst}
  mrkld_sp_mst: {config: ../crst/gta2cs_resnet38_mrkld_sp_mst.py, source_stage_from: cbst}
seeds: [0, 1, 2]
