# An upper bound: it trains on the foggy images' own labels.
_base_ = "cs2foggy_source_only.py"

train_dataloader = dict(dataset=dict(source=dict(fog_density=dict(same_as="fog_density"))))
