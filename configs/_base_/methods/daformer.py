_base_ = "../models/daformer.py"

model = dict(
    labeller=dict(type="mmplda.SegTeacher", momentum=0.999, threshold=0.968),
    terms=dict(
        feature_distance=dict(
            type="mmplda.FeatureDistance",
            weight=0.005,
            classes=[6, 7, 11, 12, 13, 14, 15, 16, 17, 18],
            min_share=0.75,
        ),
        mixed=dict(type="mmplda.ClassMix", colour=dict(type="mmplda.ColourAugmentation")),
    ),
)
