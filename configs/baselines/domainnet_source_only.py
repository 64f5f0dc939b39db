_base_ = "domainnet_mcc.py"

model = dict(terms=dict(mcc=None))
train_dataloader = dict(dataset=dict(target=None))
