_base_ = "sdat.py"

model = dict(
    labeller=dict(type="mmplda.ClsTeacher", momentum=0.9),
    terms=dict(
        masked=dict(
            type="mmplda.ClsMaskedConsistency",
            ratio=0.7,
            patch_size=64,
            colour=dict(type="mmplda.ColourAugmentation"),
        )
    ),
)
