_base_ = "visda_mrkld.py"

model = dict(terms=dict(regulariser=None))
