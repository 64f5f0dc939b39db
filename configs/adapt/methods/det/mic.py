# Adds SADA's adversarial terms, on a network whose presets for them are not None.
_base_ = "self-training.py"

model = dict(
    terms=dict(
        image_alignment=dict(
            type="mmplda.ImageAlignment", gradient_scale=-0.025, preset="image_alignment"
        ),
        instance_alignment=dict(
            type="mmplda.InstanceAlignment", gradient_scale=-0.1, preset="instance_alignment"
        ),
        consistency=dict(
            type="mmplda.AlignmentConsistency",
            image_gradient_scale=0.0025,
            instance_gradient_scale=0.01,
            preset="alignment_consistency",
        ),
    )
)
