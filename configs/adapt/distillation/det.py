_base_ = "base.py"

model = dict(
    labeller=dict(type="mmplda.DetExternalLabeller", threshold=0.5, unsure_from=0.3),
    terms=dict(target=dict(type="mmplda.DetTarget", skips_empty=False)),
)
