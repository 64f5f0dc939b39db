# Each benchmark sets the keys that these follow.
_base_ = "cls_pairs.py"

__source = dict(domain=dict(same_as="source_domain"))
__target = dict(domain=dict(same_as="target_domain"))

train_dataloader = dict(dataset=dict(source=dict(__source), target=dict(__target)))
val_dataloader = dict(dataset=dict(__target))
