__scale = (1600, 800)

train_dataloader = dict(
    batch_size=1,
    num_workers="auto",
    sampler=dict(type="mmplda.PairSampler"),
    dataset=dict(type="mmplda.DomainPairs", source=dict(scale=__scale), target=dict(scale=__scale)),
)
val_dataloader = dict(
    batch_size=8,
    num_workers="auto",
    sampler=dict(type="DefaultSampler", shuffle=False),
    batch_sampler=dict(type="mmplda.OneShapeBatches"),
    dataset=dict(scale=__scale, test_mode=True),
)
val_cfg = dict(type="ValLoop")
val_evaluator = dict(type="mmplda.AP50")
