_base_ = ["../_base_/methods/cls_mic.py", "../_base_/datasets/officehome.py"]

# As SDAT's authors give it.
model = dict(
    student=dict(neck=dict(out_channels=2048), head=dict(in_channels=2048)),
    terms=dict(mcc=dict(temperature=2.5)),
)
default_hooks = dict(results=dict(oracle=True))  # the official code reports its best epoch
