# MIC with SDAT's terms.
model = dict(
    labeller=dict(preset="teacher"),
    terms=dict(
        masked=dict(type="mmplda.ClsMaskedConsistency", preset="masking"),
        mcc=dict(type="mmplda.MCC", temperature=2.0),
        cdan=dict(type="mmplda.CDAN", ramp_share=1000 / 30000, preset="cdan"),
    ),
)
