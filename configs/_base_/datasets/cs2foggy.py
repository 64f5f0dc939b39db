_base_ = "det_pairs.py"

fog_density = 0.02  # 0.005, 0.01 or 0.02, or a list of them
polygons_only = True  # the official converter's boxes; False keeps every object, as mmdet does

__clear = dict(
    type="mmplda.CityscapesBoxes", root="cityscapes", polygons_only=dict(same_as="polygons_only")
)
__foggy = dict(__clear, fog_density=dict(same_as="fog_density"))

train_dataloader = dict(
    dataset=dict(source=dict(__clear, split="train"), target=dict(__foggy, split="train"))
)
val_dataloader = dict(dataset=dict(__foggy, split="val"))
