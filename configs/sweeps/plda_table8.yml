# The PLDA paper's Table 8: masking strategies, with one seed.
extends: officehome_strategy.yml
seeds: [0]
report: true
