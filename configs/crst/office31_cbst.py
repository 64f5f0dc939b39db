_base_ = "office31_mrkld.py"

model = dict(terms=dict(regulariser=None))
