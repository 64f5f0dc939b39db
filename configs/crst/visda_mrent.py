_base_ = "visda_mrkld.py"

model = dict(terms=dict(regulariser=dict(kind="mrent")))
