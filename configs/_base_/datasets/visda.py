_base_ = "cls_domains.py"

source_domain = "train"
target_domain = "validation"
num_classes = 12

__data = dict(type="mmplda.VisDA", root="visda2017")

train_dataloader = dict(
    dataset=dict(source=dict(__data, crop_area=None), target=dict(__data, crop_area=None))
)
val_dataloader = dict(dataset=dict(__data))
