"""``adapt`` with each task's default recipe, on a frozen DINOv2 that is a few channels wide."""

import mmplda

WIDTH = 8
TINY_ARCH = {"embed_dims": WIDTH, "num_layers": 4, "num_heads": 2, "feedforward_channels": 8}


def get_tiny_options(task, roles=("source", "target"), has_val=True):
    """Returns the options that shrink the network, and the images of the domains in ``roles``."""
    options = {"model.pretrained": None, "model.student.backbone.settings": {"arch": TINY_ARCH}}
    if task == "cls":
        scale = (32, 32)
    else:
        scale = (56, 42)
        options |= {"model.student.neck.hidden_channels": 16, "default_hooks.panels.count": 0}
        options |= {"train_dataloader.dataset.crop_size": (28, 42)}
        options |= {"train_dataloader.dataset.views.source": 3}
        options["model.student.neck.out_channels"] = WIDTH
    if task == "seg":
        options["model.student.decode_head.in_channels"] = [WIDTH, 16]
    if task == "det":
        widths = [
            "rpn_head.in_channels",
            "rpn_head.feat_channels",
            "roi_head.bbox_head.in_channels",
        ]
        widths += ["roi_head.bbox_roi_extractor.out_channels", "roi_head.bbox_head.fc_out_channels"]
        options |= {f"model.student.{key}": WIDTH for key in widths}
        proposals = {"nms_pre": 30, "max_per_img": 12}
        options["model.student.train_cfg.rpn_proposal"] = proposals
        options["model.student.train_cfg.rcnn.sampler.num"] = 12
        options["model.student.test_cfg.rpn"] = proposals
    options |= {f"train_dataloader.dataset.{role}.scale": scale for role in roles}
    return options | ({"val_dataloader.dataset.scale": scale} if has_val else {})


def adapt_tiny(task, data, work_dir, options=None, **flags):
    flags = {"source": data.source, "val": data.val, "size": "small", "iters": 8, **flags}
    roles = ["source"] if flags["source"] else []
    roles += [] if flags.get("method") == "source-only" else ["target"]
    options = get_tiny_options(task, roles, bool(flags["val"])) | (options or {})
    return mmplda.adapt(
        task, work_dir=work_dir, target=data.target, classes=data.classes, options=options, **flags
    )
