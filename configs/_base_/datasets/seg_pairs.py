train_dataloader = dict(
    batch_size=2,
    num_workers="auto",
    sampler=dict(type="mmplda.PairSampler"),
    dataset=dict(
        type="mmplda.DomainPairs",
        crop_size=(1024, 1024),
        source=dict(
            max_class_share=0.75,
            rare_classes=dict(
                type="mmplda.RareClassSampling", temperature=0.01, min_pixels=3000, crop_ratio=2.0
            ),
        ),
    ),
)
val_dataloader = dict(
    batch_size=8,
    num_workers="auto",
    sampler=dict(type="DefaultSampler", shuffle=False),
    batch_sampler=dict(type="mmplda.OneShapeBatches"),
)
val_cfg = dict(type="ValLoop")
val_evaluator = dict(type="mmplda.MeanIoU")
