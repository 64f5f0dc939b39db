"""Generated detection data, and a tiny detector."""

import json

import numpy as np
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper

from helpers import build_recipe, save_image, take_step
from mmplda.config.loader import load_config
from mmplda.recipes.data_options import DataOptions
from mmplda.registry import DATASETS, MODELS
from mmplda.training.runner import SelfTrainingRunner

# Shrinks any detector.
NARROW = {
    "model.pretrained": None,
    "model.student.backbone.depth": 18,
    "model.student.backbone.stem_channels": 4,
    "model.student.backbone.base_channels": 4,
    "model.student.neck.in_channels": [4, 8, 16, 32],
    "model.student.neck.out_channels": 10,
    "model.student.rpn_head.in_channels": 10,
    "model.student.rpn_head.feat_channels": 4,
    "model.student.roi_head.bbox_roi_extractor.out_channels": 10,
    "model.student.roi_head.bbox_head.in_channels": 10,
    "model.student.roi_head.bbox_head.fc_out_channels": 12,
    "model.student.train_cfg.rpn_proposal.nms_pre": 20,
    "model.student.test_cfg.rpn.nms_pre": 20,
    "train_dataloader.num_workers": 0,
    "train_dataloader.dataset.source.scale": (96, 64),
    "train_cfg.max_iters": 3,
    "train_cfg.burn_in": 0.0,
    "default_hooks.panels.count": 0,
}
NARROW_ADAPTING = {
    **NARROW,
    "model.labeller.threshold": 0.0,
    "model.student.test_cfg.rcnn.max_per_img": 3,
    "model.terms.image_alignment.channels": 6,
    "model.terms.instance_alignment.channels": 6,
    "model.terms.masked.patch_size": 8,
    "train_dataloader.dataset.target.scale": (96, 64),
}
CLASS_COLOURS = {"car": (250, 20, 20), "van": (20, 20, 250)}


def write_coco(directory, count=4, seed=0, shape=(72, 100)):
    """Grey images, each with a red car in its left half and a blue van in its right."""
    random, images, annotations = np.random.default_rng(seed), [], []
    for index in range(count):
        pixels = random.integers(90, 110, (*shape, 3), dtype=np.uint8)
        for category, colour in enumerate(CLASS_COLOURS.values()):
            box = random.integers((50 * category, 0, 16, 16), (50 * category + 20, 30, 30, 40))
            left, top, width, height = box.tolist()
            pixels[top : top + height, left : left + width] = colour
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index + 1,
                    "category_id": category + 1,
                    "bbox": [left, top, width, height],
                    "area": width * height,
                    "iscrowd": 0,
                }
            )
        save_image(directory / f"images/{index}.png", pixels)
        size = {"height": shape[0], "width": shape[1]}
        images.append({"id": index + 1, "file_name": f"{index}.png", **size})
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(CLASS_COLOURS)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(content))
    return directory


def edit_coco(directory, change):
    path = directory / "annotations.json"
    content = json.loads(path.read_bytes())
    change(content)
    path.write_text(json.dumps(content))


def write_coco_datasets(root, count=4):
    names = ("source", "target", "val")
    return DataOptions(*(write_coco(root / name, count, seed) for seed, name in enumerate(names)))


def write_foggy(root, shape=(64, 128), count=3):
    """Adds instance masks and foggy images to what ``write_benchmarks`` wrote."""
    random, unit = np.random.default_rng(0), shape[0] // 16
    for index in range(count):
        mask = np.full(shape, 7, np.uint16)
        mask[2 * unit : 9 * unit, index * unit : 12 * unit] = 26000
        mask[6 * unit : 15 * unit, 20 * unit : 25 * unit] = 24001
        for split in ("train", "val"):
            stem = f"{split}/ulm/ulm_{index:06d}_000019"
            save_image(root / f"cityscapes/gtFine/{stem}_gtFine_instanceIds.png", mask)
            for density in (0.005, 0.01, 0.02):
                image = random.integers(0, 60, (*shape, 3)) + 150 * (mask[..., None] > 7)
                name = f"leftImg8bit_foggy/{stem}_leftImg8bit_foggy_beta_{density}.png"
                save_image(root / "cityscapes" / name, image.astype(np.uint8))
    return root


def build_det_config(data_options, run, options=None, method="plda", size="base"):
    cfg = build_recipe("det", size, data_options, method)
    narrow = NARROW_ADAPTING if method in ("plda", "mic") else NARROW
    scoring = {"val_dataloader.dataset.scale": (96, 64), "val_dataloader.num_workers": 0}
    common = {
        "model.student.data_preprocessor.std": [58.0] * 3,
        "train_dataloader.batch_size": 2,
        "work_dir": str(run),
    }
    load_config(
        cfg, {**narrow, **(scoring if data_options.val else {}), **common, **(options or {})}
    )
    return cfg


def train_det(data_options, run, options=None, method="plda", size="base"):
    runner = SelfTrainingRunner.from_cfg(build_det_config(data_options, run, options, method, size))
    runner.train()
    return runner


def run_one_step(data_options, options=None, device="cpu", before=None, seed=0):
    """Takes a step with learning rate 0. Returns the model, the step, and the gradients by name."""
    cfg = build_det_config(
        data_options, "unused", {"optim_wrapper.optimizer.lr": 0.0, **(options or {})}
    )
    model = MODELS.build(cfg.model).to(device)
    model.init_weights()
    if before:
        before(model)
    pairs = DATASETS.build(cfg.train_dataloader.dataset)
    wrapper = build_optim_wrapper(model, cfg.optim_wrapper)
    wrapper.zero_grad = lambda: None
    result = take_step(model, pseudo_collate([pairs[seed, 0], pairs[seed, 1]]), wrapper)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return model, result.step, gradients
