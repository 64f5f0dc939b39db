# The pair of the paper's ratio ablation.
_base_ = "../officehome_mic.py"

source_domain = "Product"
target_domain = "Art"
