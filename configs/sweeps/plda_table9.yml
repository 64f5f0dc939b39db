# The PLDA paper's Table 9: masking ratios, with one seed.
extends: officehome_ratio.yml
seeds: [0]
report: true
