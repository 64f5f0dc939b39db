_base_ = ["../_base_/methods/cls_mic.py", "../_base_/datasets/office31.py"]

__steps = 20_000
model = dict(terms=dict(cdan=dict(ramp_share=1000 / __steps)))
param_scheduler = dict(growth=__steps / 1000)
train_cfg = dict(max_iters=__steps)
default_hooks = dict(results=dict(oracle=True))  # the official code reports its best epoch
