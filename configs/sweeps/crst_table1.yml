# The CRST paper's Table 1: VisDA-2017.
extends: visda_crst.yml
report: true
