family = "rounds"
model = dict(
    # In one pool with the whole source, the few labelled images would hardly count.
    labeller=dict(type="mmplda.ClsRounds", weigh_by_pool=False, preset="round_labeller"),
    terms=dict(target=dict(type="mmplda.ClsTarget")),
)
train_cfg = dict(type="mmplda.RoundLoop")
