_base_ = "cls_domains.py"

source_domain = "amazon"  # amazon, dslr or webcam
target_domain = "webcam"  # one of them, or a list to pool
num_classes = 31

__data = dict(type="mmplda.Office31", root="office31")

train_dataloader = dict(dataset=dict(source=dict(__data), target=dict(__data)))
val_dataloader = dict(dataset=dict(__data))
