_base_ = "sada.py"

model = dict(
    labeller=dict(type="mmplda.DetTeacher", momentum=0.9, threshold=0.8),
    terms=dict(
        masked=dict(
            type="mmplda.DetMaskedConsistency",
            ratio=0.5,
            patch_size=32,
            proposals=2000,
            # The official code rolls once a run. With its seed, it never jitters and always blurs.
            colour=dict(
                type="mmplda.ColourAugmentation", jitter_probability=0.0, blur_probability=1.0
            ),
        )
    ),
)
