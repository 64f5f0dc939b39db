# The CRST paper's Table 4: Synthia to Cityscapes.
extends: synthia2cs_crst.yml
report: true
