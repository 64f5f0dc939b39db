# What `mmplda distill` shares in all tasks. It sets `train_cfg.teacher`.
family = "distillation"
train_cfg = dict(type="mmplda.DistillationLoop")
default_hooks = dict(comparison=dict(type="mmplda.TeacherComparisonHook"))
