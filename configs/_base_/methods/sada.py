_base_ = "../models/faster_rcnn.py"

model = dict(
    terms=dict(
        image_alignment=dict(
            type="mmplda.ImageAlignment", gradient_scale=-0.025, channels=512, upsample=True
        ),
        instance_alignment=dict(
            type="mmplda.InstanceAlignment",
            gradient_scale=-0.1,
            channels=1024,
            levels=1,
            own_rois=True,
        ),
        consistency=dict(
            type="mmplda.AlignmentConsistency",
            image_gradient_scale=0.0025,
            instance_gradient_scale=0.01,
        ),
    )
)
