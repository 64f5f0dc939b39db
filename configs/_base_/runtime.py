runner_type = "mmplda.SelfTrainingRunner"
randomness = dict(seed=0)
env_cfg = dict(dist_cfg=dict(backend="nccl"))

default_hooks = dict(
    runtime_info=dict(type="mmplda.RuntimeHook"),
    logger=dict(type="mmplda.ProgressHook", interval=50),
    checkpoint=dict(type="mmplda.CheckpointHook", interval=2000),
    collapse=dict(type="mmplda.CollapseHook", interval=20),
    panels=dict(type="mmplda.PanelHook", count=20),
    results=dict(type="mmplda.ResultsHook"),
)
# ProgressHook has already averaged the losses over its interval.
log_processor = dict(by_epoch=False, mean_pattern=r".*time.*")
visualizer = dict(type="Visualizer", vis_backends=[dict(type="LocalVisBackend")])
