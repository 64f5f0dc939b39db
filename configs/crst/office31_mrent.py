_base_ = "office31_mrkld.py"

model = dict(terms=dict(regulariser=dict(kind="mrent")))
