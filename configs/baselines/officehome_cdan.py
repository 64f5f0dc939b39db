_base_ = "officehome_sdat.py"

model = dict(terms=dict(mcc=None))
optim_wrapper = dict(rho=0.0)
