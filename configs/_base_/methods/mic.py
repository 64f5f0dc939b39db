_base_ = "hrda.py"

model = dict(
    terms=dict(
        masked=dict(
            type="mmplda.SegMaskedConsistency",
            ratio=0.7,
            patch_size=64,
            colour=dict(type="mmplda.ColourAugmentation"),
        )
    )
)
