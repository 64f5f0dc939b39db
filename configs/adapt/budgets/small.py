# `--size small`, for a CPU: each network's steps and batch. The default networks train on a fixed
# set of views, which stay in memory and whose trunk features are cached.
seg = dict(
    default=dict(
        train_cfg=dict(max_iters=1200),
        train_dataloader=dict(
            batch_size=2,
            num_workers=0,
            dataset=dict(views=dict(source=360, target=140, labelled_target=100)),
        ),
        default_hooks=dict(checkpoint=dict(interval=400)),
        overrides=dict(rounds=dict(train_cfg=dict(max_iters=1000))),
    ),
    light=dict(
        train_cfg=dict(max_iters=1600),
        default_hooks=dict(
            checkpoint=dict(interval=200), logger=dict(interval=100), panels=dict(count=8)
        ),
        overrides=dict(distillation=dict(train_cfg=dict(max_iters=800))),
    ),
    dinov2_small=dict(
        train_cfg=dict(max_iters=700),
        default_hooks=dict(checkpoint=dict(interval=100), panels=dict(count=4)),
    ),
)
det = dict(
    default=dict(
        train_cfg=dict(max_iters=1600),
        train_dataloader=dict(
            batch_size=2,
            num_workers=0,
            dataset=dict(views=dict(source=420, target=200, labelled_target=100)),
        ),
        default_hooks=dict(checkpoint=dict(interval=400)),
    ),
    light=dict(
        train_cfg=dict(max_iters=1400),
        train_dataloader=dict(batch_size=2),
        default_hooks=dict(
            checkpoint=dict(interval=200), logger=dict(interval=100), panels=dict(count=8)
        ),
        overrides=dict(distillation=dict(train_cfg=dict(max_iters=1000))),
    ),
)
cls = dict(
    default=dict(train_cfg=dict(most_images=1500)),
    tuned=dict(
        train_cfg=dict(max_iters=200),
        train_dataloader=dict(
            batch_size=16, dataset=dict(source=dict(crop_area=None), target=dict(crop_area=None))
        ),
        default_hooks=dict(checkpoint=dict(interval=50)),
    ),
    light=dict(
        train_cfg=dict(max_iters=280),
        default_hooks=dict(
            checkpoint=dict(interval=70), logger=dict(interval=20), panels=dict(count=4)
        ),
        overrides=dict(
            rounds=dict(train_cfg=dict(max_iters=660), train_dataloader=dict(batch_size=16)),
            distillation=dict(train_cfg=dict(max_iters=400), train_dataloader=dict(batch_size=16)),
        ),
    ),
    dinov2_small=dict(
        train_cfg=dict(max_iters=170),
        train_dataloader=dict(batch_size=24),
        default_hooks=dict(
            checkpoint=dict(interval=50), logger=dict(interval=20), panels=dict(count=4)
        ),
    ),
)
