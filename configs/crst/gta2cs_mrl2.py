_base_ = "gta2cs_mrkld.py"

model = dict(terms=dict(regulariser=dict(kind="mrl2")))
