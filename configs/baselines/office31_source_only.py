_base_ = "office31_mcc.py"

model = dict(terms=dict(mcc=None))
train_dataloader = dict(dataset=dict(target=None))
