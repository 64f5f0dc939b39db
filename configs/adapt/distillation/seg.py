_base_ = "base.py"

model = dict(
    labeller=dict(type="mmplda.SegExternalLabeller"),
    terms=dict(target=dict(type="mmplda.SegTarget"), mixed=dict(preset="mixing")),
)
