# FixMatch (Sohn et al., NeurIPS 2020), as Transfer-Learning-Library runs it on Office-Home.
_base_ = [
    "../_base_/models/resnet.py",
    "../_base_/datasets/officehome.py",
    "../_base_/datasets/fixmatch_views.py",
]

model = dict(
    student=dict(neck=dict(out_channels=1024), head=dict(in_channels=1024)),
    labeller=dict(type="mmplda.ClsTeacher", momentum=None, threshold=0.9, weighted=False),
    terms=dict(source=dict(joint=False), strong=dict(type="mmplda.ClsStrongView")),
)

train_dataloader = dict(dataset=dict(target=_base_.pop("fixmatch_target")))

optim_wrapper = dict(optimizer=dict(lr=0.003))
param_scheduler = dict(growth=0.0004 * 20_000)
train_cfg = dict(max_iters=20_000)
default_hooks = dict(results=dict(oracle=True))  # that code reports its best epoch
