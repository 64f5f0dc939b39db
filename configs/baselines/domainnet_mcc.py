_base_ = "domainnet_sdat.py"

model = dict(terms=dict(cdan=None))
optim_wrapper = dict(rho=0.0)
