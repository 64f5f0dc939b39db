# `--size base`, for a GPU. It encodes fast enough to draw every crop anew. A network that is not
# listed keeps its paper's schedule.
__fresh_views = dict(
    train_cfg=dict(max_iters=10_000),
    train_dataloader=dict(
        batch_size=8, dataset=dict(views=dict(source=None, target=None, labelled_target=None))
    ),
)
__crops = dict(crop_area=(0.5, 1.0))
__student = dict(train_cfg=dict(max_iters=10_000), train_dataloader=dict(batch_size=16))
__light = dict(overrides=dict(distillation=__student))

seg = dict(default=__fresh_views, light=__light)
det = dict(default=__fresh_views, light=__light)
cls = dict(
    light=__light,
    default=dict(train_cfg=dict(most_images=100_000)),
    tuned=dict(
        train_cfg=dict(max_iters=5000),
        train_dataloader=dict(dataset=dict(source=__crops, target=__crops)),
    ),
    dinov2_base=dict(train_cfg=dict(max_iters=5000)),
)
