_base_ = "mic.py"

model = dict(plda=dict(type="mmplda.PLDA", preset="plda"))
