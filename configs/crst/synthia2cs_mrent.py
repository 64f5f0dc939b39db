_base_ = "synthia2cs_mrkld.py"

model = dict(terms=dict(regulariser=dict(kind="mrent")))
