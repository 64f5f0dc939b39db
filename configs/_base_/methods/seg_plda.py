# Not in the chain, because two methods take it up: see `cls_plda.py`.
plda = dict(
    type="mmplda.PLDA", sites=["decode_head.fuse"], ratio=0.1, strategy="guided", calibrate=False
)
