model = dict(
    labeller=dict(preset="teacher"),
    terms=dict(target=dict(type="mmplda.ClsTarget", preset="target")),
)
