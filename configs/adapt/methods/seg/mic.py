_base_ = "self-training.py"

model = dict(terms=dict(masked=dict(type="mmplda.SegMaskedConsistency", preset="masking")))
