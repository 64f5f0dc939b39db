_base_ = "cls_domains.py"

source_domain = "Art"  # Art, Clipart, Product or Real_World
target_domain = "Clipart"  # one of them, or a list to pool
num_classes = 65

__data = dict(type="mmplda.OfficeHome", root="office_home")

train_dataloader = dict(dataset=dict(source=dict(__data), target=dict(__data)))
val_dataloader = dict(dataset=dict(__data))
