_base_ = "cbst.py"

__mrkld = dict(type="mmplda.ClsRegulariser", kind="mrkld", views=["source"])
model = dict(terms=dict(regulariser=__mrkld))
