# Not in the chain, because VisDA's and DomainNet's MIC configs change `model` too. A config with
# this among its bases takes it up with `model = dict(plda=_base_.pop("plda"))`.
plda = dict(
    type="mmplda.PLDA",
    sites=["backbone.layer1", "backbone.layer2", "backbone.layer3", "backbone.layer4"],
    ratio=0.2,
    strategy="guided",
    calibrate=False,
)
