# Faster R-CNN with detectron2's settings, from the weights of mmdet's Mask R-CNN on COCO (3x).
_base_ = "faster_rcnn.py"

__l1 = dict(_delete_=True, type="L1Loss")

model = dict(
    pretrained="https://download.openmmlab.com/mmdetection/v2.0/mask_rcnn/"
    "mask_rcnn_r50_caffe_fpn_mstrain-poly_3x_coco/mask_rcnn_r50_caffe_fpn_mstrain-poly_3x_coco_"
    "bbox_mAP-0.408__segm_mAP-0.37_20200504_163245-42aa3d00.pth",
    student=dict(
        rpn_head=dict(loss_bbox=dict(__l1)),
        roi_head=dict(
            bbox_roi_extractor=dict(roi_layer=dict(sampling_ratio=0)),
            bbox_head=dict(loss_bbox=dict(__l1)),
        ),
        train_cfg=dict(rpn=dict(allowed_border=-1), rcnn=dict(sampler=dict(num=512))),
    ),
)
