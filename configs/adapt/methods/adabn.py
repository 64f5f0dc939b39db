# The source alone, and then BatchNorm's statistics from the target.
default_hooks = dict(
    target_statistics=dict(type="mmplda.TargetStatisticsHook", batches=40, batch_size=8)
)
