_base_ = "mic.py"

model = dict(plda=dict(type="mmplda.PLDA", ratio=0.2, preset="plda"))
