_base_ = "visda_sdat.py"

model = dict(terms=dict(cdan=None))
optim_wrapper = dict(rho=0.0)
