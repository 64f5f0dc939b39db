# The CRST paper's variants.
variants:
  cbst: {config: ../crst/office31_cbst.py}
  mrl2: {config: ../crst/office31_mrl2.py, source_stage_from: cbst}
  mrent: {config: ../crst/office31_mrent.py, source_stage_from: cbst}
  mrkld: {config: ../crst/office31_mrkld.py, source_stage_from: cbst}
  lrent: {config: ../crst/office31_lrent.py, source_stage_from: cbst}
  mrkld_lrent: {config: ../crst/office31_mrkld_lrent.py, source_stage_from: cbst}
settings:
  amazon_to_dslr: {source_domain: amazon, target_domain: dslr}
  amazon_to_webcam: {source_domain: amazon, target_domain: webcam}
  dslr_to_amazon: {source_domain: dslr, target_domain: amazon}
  dslr_to_webcam: {source_domain: dslr, target_domain: webcam}
  webcam_to_amazon: {source_domain: webcam, target_domain: amazon}
  webcam_to_dslr: {source_domain: webcam, target_domain: dslr}
seeds: [0, 1, 2]
