# The CRST paper's Table 3, for ResNet-38, whose ImageNet weights are yours to give.
extends: gta2cs_resnet38_crst.yml
report: true
