# ALDI++ on its own protocol: 10,000 steps of burn-in, then 15,000 of 24 + 24 images.
_base_ = ["../_base_/methods/aldi.py", "../_base_/datasets/cs2foggy_full.py"]

# The authors average the loss over all 48 images, so each domain has half the weight.
model = dict(terms=dict(source=dict(weight=0.5), masked=dict(weight=0.5)))

optim_wrapper = dict(optimizer=dict(lr=0.06), paramwise_cfg=None, accumulative_counts=12)
param_scheduler = dict(warmup_share=100 / 25000, start_factor=0.01, drop_shares=[])
train_cfg = dict(max_iters=25000, burn_in=10000 / 25000, val_interval=100)

# The paper scores the teacher, and reports its best score on the target's labels.
default_hooks = dict(teacher=dict(type="mmplda.TeacherScoringHook"), results=dict(oracle=True))
