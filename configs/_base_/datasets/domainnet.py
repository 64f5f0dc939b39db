_base_ = "cls_domains.py"

source_domain = "clipart"  # clipart, infograph, painting, quickdraw, real or sketch
target_domain = "painting"  # one of them, or a list to pool
num_classes = 345

__data = dict(type="mmplda.DomainNet", root="domainnet")

train_dataloader = dict(
    dataset=dict(source=dict(__data, split="train"), target=dict(__data, split="train"))
)
val_dataloader = dict(dataset=dict(__data, split="test"))
