# Self-training in rounds with MRKLD.
_base_ = "../models/deeplabv2.py"

model = dict(
    labeller=dict(type="mmplda.SegRounds", scale_factor=0.9),
    terms=dict(
        target=dict(type="mmplda.SegTarget"),
        regulariser=dict(type="mmplda.SegRegulariser", kind="mrkld", views=["target"]),
    ),
)
