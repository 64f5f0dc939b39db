__scale = (256, 256)

train_dataloader = dict(
    batch_size=32,
    num_workers="auto",
    sampler=dict(type="mmplda.PairSampler"),
    dataset=dict(type="mmplda.DomainPairs", source=dict(scale=__scale), target=dict(scale=__scale)),
)
val_dataloader = dict(
    batch_size=32,
    num_workers="auto",
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(scale=__scale, test_mode=True),
)
val_cfg = dict(type="ValLoop")
val_evaluator = dict(type="mmplda.ClassAccuracy")
