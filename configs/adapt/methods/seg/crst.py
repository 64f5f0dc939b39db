_base_ = "cbst.py"

__mrkld = dict(type="mmplda.SegRegulariser", kind="mrkld", views=["target"], preset="regulariser")
model = dict(terms=dict(regulariser=__mrkld))
