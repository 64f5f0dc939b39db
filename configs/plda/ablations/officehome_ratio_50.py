_base_ = "officehome_guided.py"

model = dict(plda=dict(ratio=0.5))
