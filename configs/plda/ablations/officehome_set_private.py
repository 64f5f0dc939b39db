_base_ = "officehome_guided.py"

model = dict(plda=dict(strategy="set_private"))
