"""Shrunken configs of the frameworks' models, and runs of ``adapt`` on them."""

import torch
from mmengine.registry import DefaultScope

import mmplda
from mmplda import registry
from mmplda.config.loader import read_config
from task_helpers import TASKS

_RESNET = """
    backbone=dict(depth=18, stem_channels=4, base_channels=4, frozen_stages=-1, init_cfg=None),"""
_LAYER = "dict(embed_dims=32, num_heads=2)"
_FFN = "ffn_cfg=dict(embed_dims=32, feedforward_channels=16)"
_DENSE = f"""{_RESNET}
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=32),
    bbox_head=dict(in_channels=32, feat_channels=64, stacked_convs=1),
    test_cfg=dict(score_thr=0.0, nms_pre=50, max_per_img=20),"""
_TWO_STAGE = f"""{_RESNET}
    neck=dict(in_channels=[4, 8, 16, 32], out_channels=10),
    rpn_head=dict(in_channels=10, feat_channels=4),
    train_cfg=dict(rpn_proposal=dict(nms_pre=20, max_per_img=20)),
    test_cfg=dict(rpn=dict(nms_pre=20, max_per_img=30), rcnn=dict(max_per_img=20)),"""

# By name: the task, the framework's config, and what shrinks its model.
MODELS = {
    "rtmdet": (
        "det",
        "mmdet::rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
        """backbone=dict(widen_factor=0.125, init_cfg=None),
        neck=dict(in_channels=[32, 64, 128], out_channels=16),
        bbox_head=dict(in_channels=16, feat_channels=16),
        test_cfg=dict(max_per_img=20),""",
    ),
    "fcos": ("det", "mmdet::fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py", _DENSE),
    "retinanet": ("det", "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py", _DENSE),
    "faster_rcnn": (
        "det",
        "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
        f"""{_TWO_STAGE} roi_head=dict(
            bbox_roi_extractor=dict(out_channels=10),
            bbox_head=dict(in_channels=10, fc_out_channels=12))""",
    ),
    "cascade_rcnn": (
        "det",
        "mmdet::cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
        f"""{_TWO_STAGE} roi_head=dict(
            bbox_roi_extractor=dict(out_channels=10),
            bbox_head=[
                dict(head, in_channels=10, fc_out_channels=12)
                for head in _base_.model.roi_head.bbox_head
            ])""",
    ),
    "dino": (
        "det",
        "mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py",
        f"""{_RESNET} num_queries=12, neck=dict(in_channels=[8, 16, 32]),
        encoder=dict(num_layers=1, layer_cfg=dict(ffn_cfg=dict(feedforward_channels=16))),
        decoder=dict(num_layers=2, layer_cfg=dict(ffn_cfg=dict(feedforward_channels=16))),
        dn_cfg=dict(group_cfg=dict(num_dn_queries=4)),""",
    ),
    "mask2former": (
        "seg",
        "mmseg::mask2former/mask2former_r50_8xb2-90k_cityscapes-512x1024.py",
        f"""{_RESNET} decode_head=dict(
            in_channels=[4, 8, 16, 32], feat_channels=32, out_channels=32, num_queries=6,
            positional_encoding=dict(num_feats=16), train_cfg=dict(num_points=64),
            pixel_decoder=dict(
                positional_encoding=dict(num_feats=16), norm_cfg=dict(num_groups=4),
                encoder=dict(num_layers=1, layer_cfg=dict(self_attn_cfg={_LAYER}, {_FFN}))),
            transformer_decoder=dict(num_layers=2, layer_cfg=dict(
                self_attn_cfg={_LAYER}, cross_attn_cfg={_LAYER}, {_FFN})))""",
    ),
    "segformer": (
        "seg",
        "mmseg::segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py",
        """backbone=dict(embed_dims=8, num_layers=[1, 1, 1, 1], init_cfg=None),
        decode_head=dict(in_channels=[8, 16, 40, 64], channels=20)""",
    ),
    "vit": (
        "cls",
        "mmpretrain::vision_transformer/vit-base-p16_64xb64_in1k.py",
        """backbone=dict(
            img_size=32, patch_size=8,
            arch=dict(_delete_=True, embed_dims=20, num_layers=2, num_heads=2,
                      feedforward_channels=16)),
        head=dict(in_channels=20, hidden_dim=12)""",
    ),
}
_SETS = (
    "train_dataloader.dataset.source",
    "train_dataloader.dataset.target",
    "val_dataloader.dataset",
)
_SMALL = {
    "seg": {"train_dataloader.dataset.crop_size": (64, 64), "model.task.class_balance": 0.0},
    "det": {"train_dataloader.dataset.crop_size": (64, 64)},
    "cls": {"train_dataloader.batch_size": 4},
}
_SCALES = dict(zip(TASKS, [(96, 64), (96, 64), (37, 37)], strict=True))


def write_model(name, directory):
    task, base, overrides = MODELS[name]
    path = directory / f"{name}.py"
    path.write_text(f"_base_ = {base!r}\nmodel = dict({overrides})\n")
    return task, path


def get_small_options(task, data_options, method="plda"):
    """Returns options for 2 adapting steps on small images, in which every pseudo-label counts."""
    presence = (data_options.source, method != "source-only", data_options.val)
    scaled = [key for key, is_present in zip(_SETS, presence, strict=True) if is_present]
    scaled += ["train_dataloader.dataset.labelled_target"] if data_options.labelled_target else []
    options = {f"{key}.scale": _SCALES[task] for key in scaled} | _SMALL[task]
    options |= {"model.pretrained": None, "train_cfg.max_iters": 2, "train_cfg.burn_in": 0.0}
    options |= {"default_hooks.panels.count": 0, "default_hooks.checkpoint.snapshots": 0}
    if task != "cls" or not data_options.source:
        options["default_hooks.target_statistics.batches"] = 1
    if method in ("plda", "mic"):
        options["model.labeller.threshold"] = 0.0
    return options


def adapt(task, data_options, run, method="plda", options=None, **flags):
    sets = {
        name: getattr(data_options, name) for name in ("source", "target", "val", "labelled_target")
    }
    options = get_small_options(task, data_options, method) | (options or {})
    flags = {"classes": data_options.classes, "size": "small", **flags}
    return mmplda.adapt(task, **sets, work_dir=run, method=method, options=options, **flags)


def write_stock_checkpoint(name, directory):
    """Saves a framework model with COCO's 80 classes. Returns its config and the model."""
    _, config = write_model(name, directory)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = registry.MODELS.build(read_config(config).model).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    torch.save({"meta": {}, "state_dict": model.state_dict()}, directory / "stock.pth")
    return config, model
