# HRDA's network with the source loss alone.
_base_ = "hrda.py"

model = dict(labeller=None, terms=dict(feature_distance=None, mixed=None))
