_base_ = "visda_sdat.py"

model = dict(terms=dict(mcc=None))
optim_wrapper = dict(rho=0.0)
