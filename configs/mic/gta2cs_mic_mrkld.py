_base_ = "gta2cs_mic.py"

model = dict(
    terms=dict(
        # At CRST's weight of 0.1, confidence would settle at 0.91: below the teacher's threshold.
        regulariser=dict(
            type="mmplda.SegRegulariser", kind="mrkld", weight=0.01, views=["mixed", "masked"]
        )
    )
)
