# ALDI's baseline: 10,000 steps of 48 source images, with the strong augmentation and the EMA.
_base_ = "cs2foggy_aldi.py"

model = dict(terms=dict(source=dict(weight=1.0), masked=None))
train_dataloader = dict(dataset=dict(target=None))

optim_wrapper = dict(accumulative_counts=24)
param_scheduler = dict(warmup_share=100 / 10000)
train_cfg = dict(max_iters=10000, burn_in=0.0)
