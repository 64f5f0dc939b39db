# The source alone. A method with no labeller gets the colour augmentation of the preset `masking`.
train_dataloader = dict(dataset=dict(target=None))
