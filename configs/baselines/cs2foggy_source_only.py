_base_ = ["../_base_/models/faster_rcnn.py", "../_base_/datasets/cs2foggy.py"]

# MIC's colour augmentation, so that the comparison is fair.
__colour = dict(type="mmplda.ColourAugmentation", jitter_probability=0.0, blur_probability=1.0)
model = dict(terms=dict(source=dict(colour=__colour)))
train_dataloader = dict(dataset=dict(target=None))
