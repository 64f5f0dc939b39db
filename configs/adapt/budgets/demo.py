# `mmplda demo`: about a minute for each method.
seg = dict(
    demo=dict(
        train_cfg=dict(max_iters=500),
        train_dataloader=dict(batch_size=4),
        default_hooks=dict(
            checkpoint=dict(interval=200), logger=dict(interval=100), panels=dict(count=2)
        ),
    ),
)
det = dict(
    demo=dict(
        train_cfg=dict(max_iters=600),
        train_dataloader=dict(batch_size=2),
        default_hooks=dict(
            checkpoint=dict(interval=200), logger=dict(interval=100), panels=dict(count=2)
        ),
    ),
)
cls = dict(
    demo=dict(
        train_cfg=dict(max_iters=400),
        train_dataloader=dict(batch_size=16),
        default_hooks=dict(
            checkpoint=dict(interval=200), logger=dict(interval=100), panels=dict(count=2)
        ),
    ),
)
