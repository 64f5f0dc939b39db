# Self-training in rounds with MRKLD.
_base_ = "../models/plain_resnet.py"

model = dict(
    # In one pool with the whole source, the few kept images would hardly count.
    labeller=dict(type="mmplda.ClsRounds", weigh_by_pool=False),
    terms=dict(
        target=dict(type="mmplda.ClsTarget"),
        regulariser=dict(type="mmplda.ClsRegulariser", kind="mrkld", views=["source"]),
    ),
)
