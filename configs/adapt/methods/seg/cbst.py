family = "rounds"
model = dict(
    labeller=dict(type="mmplda.SegRounds", weigh_by_pool=False, preset="round_labeller"),
    terms=dict(target=dict(type="mmplda.SegTarget")),
)
train_cfg = dict(type="mmplda.RoundLoop")
