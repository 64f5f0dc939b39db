_base_ = "base.py"

model = dict(
    labeller=dict(type="mmplda.ClsExternalLabeller"),
    terms=dict(source=dict(joint=False), target=dict(type="mmplda.ClsTarget", view="target")),
)
