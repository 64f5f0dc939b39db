_base_ = "officehome_sdat.py"

model = dict(terms=dict(cdan=None))
optim_wrapper = dict(rho=0.0)
