# The CRST paper's Table 2: Office-31.
extends: office31_crst.yml
report: true
