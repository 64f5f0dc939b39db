"""Trains the study "Does PLDA help?" of docs/results.md, and adds each run to WORK_DIR/plda.csv.

DATA holds the directories that real_pairs.py names. DINOv2-small encodes each image once, in 8-bit
integers on an x86 CPU, so that long runs are cheap. The loop is plain PyTorch on `mmplda.core`.
"""

import argparse
import csv
from collections import OrderedDict
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import mmplda.registry  # noqa: F401

# isort: split
import torch
import torch.nn.functional as F
from sklearn.metrics import jaccard_score
from torch import Tensor, nn

from mmplda.core import VOID, ChannelMasking, Samples, Teacher, reseed
from mmplda.data.held_out import get_spaced_indices
from mmplda.models.encoder import Encoder
from mmplda.models.necks import resize_maps
from mmplda.models.quantisation import Int8Linears
from mmplda.models.weights import load_backbone, read_pretrained_weights
from mmplda.recipes.data_options import DataOptions
from mmplda.tasks import get_task_spec
from real_pairs import PAIRS, Pair

STUDY_PAIRS = ("camvid", "white_cells", "amazon_to_webcam", "webcam_to_amazon", "pacs")
VARIANTS = ("source_only", "no_mask", "guided", "random")

_BACKBONE, _PATCH_SIZE = "facebook/dinov2-small", 14
_MEAN, _STD = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]])[..., None, None]
_SCALES = {"camvid": (448, 336), "white_cells": (224, 224)}
_CLASSIFIER_SCALE = (192, 192)  # whose input side is 168
_MAX_IMAGES = {"seg": 150, "cls": 1000}  # of a directory, evenly spaced
_BATCH_SIZES = {"seg": 4, "cls": 32}  # of each domain
_WINDOW_SIDE = 8  # in patches, of a segmenter's training crops
_WIDTH, _RATIO, _THRESHOLD, _BURN_IN_STEPS = 128, 0.2, 0.9, 500
_QUARTERS = [f"alpha_distance_{number}" for number in (1, 2, 3, 4)]
_COLUMNS = ["pair", "variant", "seed", "score", *_QUARTERS, "stuck_channels"]


class Domain(NamedTuple):
    """N×C×h×w features, and their N×H×W labels. A classifier's sides are all 1."""

    features: Tensor
    labels: Tensor


@torch.no_grad()
def encode_directory(name: str, root: Path) -> Domain:
    """Returns the features and labels of a sample of the images in ``root``."""
    pair, spec = PAIRS[name], get_task_spec(PAIRS[name].task)
    is_dense = pair.task == "seg"
    output = {"grid_stride": _PATCH_SIZE, "levels": 2, "level_span": 1 / 3} if is_dense else {}
    encoder = Encoder(_BACKBONE, "none", **{"levels": 1, **output}).eval()  # type: ignore[arg-type]
    load_backbone(encoder, read_pretrained_weights(_BACKBONE), _BACKBONE)
    options = DataOptions(root, root, None, pair.classes.split() or None, pair.ignore)
    view: dict = {} if is_dense else {"test_mode": True, "whole_image": True}
    scale = _SCALES.get(name, _CLASSIFIER_SCALE)
    dataset = spec.dataset_type(root=str(root), scale=scale, **spec.recipe.reading(options), **view)
    features, labels, size = [], [], scale[::-1] if is_dense else (1, 1)
    for index in get_spaced_indices(len(dataset), min(len(dataset), _MAX_IMAGES[pair.task])):
        image, sample = map(dataset[index].get, ("inputs", "data_samples"))
        inputs = (image.flip(0)[None] - _MEAN) / _STD
        with Int8Linears():
            features.append(encoder.encode(resize_maps(inputs, size) if is_dense else inputs))
        truth = sample.gt_sem_seg.data[None] if is_dense else sample.gt_label.view(1, 1, 1, 1)
        labels.append(F.interpolate(truth.float(), size, mode="nearest-exact")[0].long())
    return Domain(torch.cat([maps for (maps,) in features]), torch.cat(labels))


def load_domains(name: str, data: Path, work_dir: Path) -> list[Domain]:
    """Returns the source, the target and the scored images. It stores them in ``work_dir``."""
    domains = []
    for directory in PAIRS[name].data_options.split():
        path = work_dir / f"{directory.replace('/', '_')}.pt"
        if not path.exists():
            torch.save(tuple(encode_directory(name, data / directory)), path)
        domains.append(Domain(*torch.load(path)))
    return domains


def sample_batch(maps: Tensor, batch_size: int) -> tuple[Tensor, ...]:
    """Returns the indices that select ``batch_size`` random windows of N×h×w×... ``maps``."""
    sides = [min(side, _WINDOW_SIDE) for side in maps.shape[1:3]]
    rows, columns = (
        torch.randint(length - side + 1, (batch_size, 1)) + torch.arange(side)
        for length, side in zip(maps.shape[1:3], sides, strict=True)
    )
    return torch.randint(len(maps), (batch_size, 1, 1)), rows[:, :, None], columns[:, None]


def compute_score(pair: Pair, network: nn.Module, scored: Domain) -> float:
    """Returns the mIoU or the accuracy, in percent."""
    logits = network.eval()(scored.features).split(1)
    size = scored.labels.shape[1:]
    predicted = torch.cat([F.interpolate(x, size, mode="bilinear").argmax(1) for x in logits])
    predicted, labels = (x[scored.labels != VOID] for x in (predicted, scored.labels))
    if pair.task == "cls":
        return 100 * (predicted == labels).float().mean().item()
    return 100 * jaccard_score(labels, predicted, labels=labels.unique(), average="macro")


def train_run(pair: Pair, domains: list[Domain], variant: str, seed: int, steps: int) -> list:
    """Returns the score, α's mean distance from 0.5 in each quarter, and the stuck channels."""
    source, target, scored = domains
    grid = source.features.shape[2:]
    labels = F.interpolate(source.labels[:, None].float(), grid, mode="nearest-exact")[:, 0].long()
    counts = labels[labels != VOID].bincount()
    class_weights, class_count = (counts / counts.sum()).clamp(min=1e-3) ** -0.4, len(counts)
    source_maps, target_maps = (x.features.movedim(1, 3).contiguous() for x in (source, target))
    reseed(seed, "network")
    hidden = nn.Sequential(nn.Conv2d(source_maps.shape[3], _WIDTH, 1), nn.GELU())
    layers = OrderedDict(hidden=hidden, classifier=nn.Conv2d(_WIDTH, class_count, 1))
    student = nn.Sequential(layers)
    teacher = Teacher(student, momentum=0.99)
    is_masked = variant in ("guided", "random")
    strategy = variant if is_masked else "guided"
    plda = ChannelMasking({"hidden": _WIDTH}, class_count, _RATIO * is_masked, strategy)
    plda.attach(student)
    probes = plda.probe_parameters()
    others = [p for p in (*student.parameters(), *plda.parameters()) if p not in set(probes)]
    groups: list[dict] = [{"params": others}, {"params": probes, "lr": 1e-2}]
    optimiser = torch.optim.AdamW(groups, lr=1e-3, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimiser, _BURN_IN_STEPS + steps, 0.9)
    batch_size, distances, logs = _BATCH_SIZES[pair.task], [], dict[str, Tensor]()
    for step in range(-_BURN_IN_STEPS, steps):
        reseed(seed, step)
        indices = sample_batch(source_maps, batch_size)
        truth = labels[indices]
        inputs = F.dropout2d(source_maps[indices].movedim(3, 1), 0.3)
        if step < 0 or variant == "source_only":
            loss = F.cross_entropy(student(inputs), truth, class_weights, ignore_index=VOID)
        else:
            clean = target_maps[sample_batch(target_maps, batch_size)].movedim(3, 1)
            with torch.no_grad():
                teacher.update(student, step)
                confidence, pseudo_labels = teacher.network(clean).softmax(1).max(1)
            kept = (confidence >= _THRESHOLD).float()
            inputs = torch.cat([inputs, F.dropout2d(clean, 0.3)])
            with plda.masking() as seen:
                source_logits, target_logits = student(inputs).chunk(2)
            loss = F.cross_entropy(source_logits, truth, class_weights, ignore_index=VOID)
            loss += (kept * F.cross_entropy(target_logits, pseudo_labels, reduction="none")).mean()
            if variant == "guided":
                first, second = seen["hidden"][0].chunk(2)
                samples = [Samples(first, truth, True), Samples(second, pseudo_labels, False, kept)]
                modeller_loss, logs = plda.loss({"hidden": samples})
                loss += modeller_loss
                distances.append(logs["alpha_distance"].item())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    with torch.no_grad():
        score = round(compute_score(pair, student, scored), 2)
    if not logs:
        return [score]
    quarters = (distances[steps * n // 4 : steps * (n + 1) // 4] for n in range(4))
    return [score, *(round(fmean(part), 3) for part in quarters), int(logs["stuck_channels"])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path)
    add("work_dir", type=Path)
    add("--pairs", nargs="+", choices=STUDY_PAIRS, default=STUDY_PAIRS)
    add("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    add("--seeds", nargs="+", type=int, default=[0, 1, 2])
    add("--steps", type=int, default=3000, help="after the burn-in")
    arguments = parser.parse_args()
    arguments.work_dir.mkdir(parents=True, exist_ok=True)
    for name in arguments.pairs:
        domains = load_domains(name, arguments.data, arguments.work_dir)
        for seed, variant in product(arguments.seeds, arguments.variants):
            values = train_run(PAIRS[name], domains, variant, seed, arguments.steps)
            row = [name, variant, seed, *values]
            with (arguments.work_dir / "plda.csv").open("a", newline="") as file:
                csv.writer(file).writerows([row] if file.tell() else [_COLUMNS, row])


if __name__ == "__main__":
    main()
