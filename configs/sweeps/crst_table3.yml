# The CRST paper's Table 3, for DeepLabv2: GTA to Cityscapes.
extends: gta2cs_crst.yml
report: true
