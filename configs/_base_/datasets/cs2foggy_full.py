# ALDI's protocol: the images' full size, all three densities of fog, and every object.
_base_ = "cs2foggy.py"

fog_density = [0.005, 0.01, 0.02]
polygons_only = False

__scale = (2048, 1024)
__training = dict(scale=__scale, scale_range=(800 / 1024, 1.0))
train_dataloader = dict(
    batch_size=2, dataset=dict(source=dict(__training), target=dict(__training))
)
val_dataloader = dict(batch_size=4, dataset=dict(scale=__scale))
