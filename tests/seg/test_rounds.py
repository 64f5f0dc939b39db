import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.dataset import pseudo_collate
from mmengine.hooks import Hook
from scipy.ndimage import gaussian_filter

from helpers import (
    CLASSES,
    SHRUNKEN,
    build_student,
    format_cfg_options,
    load_config,
    read_run_results,
    run_mmplda_command,
    save_image,
    take_step,
)
from mmplda.core import VOID
from mmplda.data.pseudo_labels import NO_LABEL, PseudoLabelStore, RoundSummary
from mmplda.engine.step import View
from mmplda.errors import UserError
from mmplda.registry import MODELS
from mmplda.runs.run import Run
from mmplda.seg.datasets.benchmarks import Cityscapes
from mmplda.seg.datasets.custom import SegFolder
from mmplda.seg.labellers import SegRounds, compute_spatial_prior
from mmplda.seg.logits import Logits, Output
from mmplda.seg.models.resnet38 import ResNet38
from mmplda.seg.terms import MixedView, SegRegulariser
from mmplda.training import resuming
from mmplda.training.runner import SelfTrainingRunner
from rounds_helpers import SMALL_ROUNDS, build_rounds_runner, train_rounds

DEEPLAB = {
    **SMALL_ROUNDS,
    "default_hooks.panels.count": 1,
    "model.student.backbone.depth": 50,
    "model.student.backbone.base_channels": 2,
    "model.student.decode_head.in_channels": 64,
}
GREYS = np.array([37, 111, 250, 0], np.uint8)
RESNET38 = {**SMALL_ROUNDS, "model.student.decode_head.in_channels": 128}


@pytest.mark.parametrize(
    ("name", "options", "logged"),
    [
        ("crst/synthia2cs_mrkld_lrent.py", DEEPLAB, "loss_regulariser"),
        ("plda/gta2cs_crst.py", DEEPLAB, "plda/set_loss"),
        ("mic/gta2cs_mic_mrkld.py", SHRUNKEN, "loss_regulariser"),
    ],
)
def test_reduced_configs_train(benchmarks, tmp_path, device, name, options, logged):
    flags = ["--work-dir", tmp_path, "--amp", *format_cfg_options(options)]
    assert run_mmplda_command("train", f"mmplda::{name}", *flags) == 0
    assert f" {logged}: " in next(tmp_path.glob("*/*.log")).read_text()
    assert read_run_results(tmp_path)["value"] is not None


def test_the_mst_row_is_the_sp_row_tested_with_tta(benchmarks, tmp_path):
    for row in ("sp", "sp_mst"):
        flags = ["--work-dir", tmp_path / row, *format_cfg_options(RESNET38)]
        assert (
            run_mmplda_command("train", f"mmplda::crst/gta2cs_resnet38_mrkld_{row}.py", *flags) == 0
        )
    test = ["test", tmp_path / "sp/config.py", tmp_path / "sp", "--work-dir", tmp_path / "tta"]
    assert run_mmplda_command(*test, "--tta") == 0
    plain, merged, tested = (
        read_run_results(tmp_path / run)["per_class"] for run in ("sp", "sp_mst", "tta")
    )
    assert merged == tested != plain


def test_labelling_averages_with_the_mirror_image_and_multiplies_by_the_prior(
    data_options, tmp_path
):
    options = {"model.labeller.spatial_prior": True, "model.labeller.scale_factor": 2.0}
    runner = train_rounds(data_options, tmp_path, options)
    labeller, pairs = runner.model.labeller, runner.train_dataloader.dataset
    batch = pseudo_collate([labeller.get_labelling_dataset(pairs.target)[0]])
    image = labeller.adapter.normalise(batch["inputs"][0][None].flip(1) / 255)
    plain, mirrored = (
        F.interpolate(labeller.network(inputs), (96, 128), mode="bilinear").softmax(1)
        for inputs in (image, image.flip(-1))
    )
    prior = torch.from_numpy(compute_spatial_prior(pairs.source))[None]
    expected = (plain + mirrored.flip(-1)) / 2 * F.interpolate(prior, (96, 128), mode="bilinear")
    torch.testing.assert_close(labeller.log_scores(batch).exp(), expected, rtol=1e-3, atol=0)


def test_prior_is_smoothed_class_frequency_and_updates_after_a_label_change(tmp_path):
    labels = np.zeros((2, 128, 128), np.uint8)
    labels[0, :40], labels[1, :20, :64], labels[1, 100:] = 1, 1, VOID
    for change in (0, 1):
        labels[1, 60:70, 60:70] = change
        for index, label_map in enumerate(labels):
            save_image(
                tmp_path / f"labels/{index}.png",
                label_map.repeat(1 + index, 0).repeat(1 + index, 1),
            )
            save_image(
                tmp_path / f"images/{index}.png", np.zeros((128 + 128 * index,) * 2, np.uint8)
            )
        source = SegFolder(root=str(tmp_path), classes=CLASSES, scale=(128, 128))
        compute_spatial_prior(source)
        prior = compute_spatial_prior(source)  # from the cache
        for index in (0, 1):
            smooth = gaussian_filter((labels == index).mean(0), 0.03 * 128, mode="mirror")
            np.testing.assert_allclose(prior[index], smooth / smooth.sum(), atol=1e-7)
        assert prior[2].max() < 1e-11


def build_labelled_target(tmp_path, labels, probabilities=None, stride=1, **settings):
    """Returns a target and its store. Its one image encodes each label as one of ``GREYS``."""
    save_image(tmp_path / "images/0.png", GREYS[labels])
    store = PseudoLabelStore(tmp_path / "store", 1)
    soft = (
        {} if probabilities is None else {"shares": probabilities[None], "stride": np.array(stride)}
    )
    store.write_batch([0], {"labels": labels[None].astype(np.int8), **soft})
    return SegFolder(root=str(tmp_path), labelled=False, **settings), store


def test_hard_and_soft_labels_follow_the_resize_crop_flip_and_padding(tmp_path):
    blocks = np.random.default_rng(0).integers(NO_LABEL, 3, (4, 6))
    labels = blocks.repeat(16, 0).repeat(16, 1)
    probabilities = (255 * (labels[::4, ::4] == np.arange(3)[:, None, None])).astype(np.uint8)
    settings = {"scale": (96, 64), "scale_range": (0.5, 2), "crop_size": (48, 56)}
    target, store = build_labelled_target(tmp_path, labels, probabilities, 4, **settings)
    target = target.with_pseudo_labels(store, void=VOID)
    np.random.seed(0)
    for _ in range(20):
        crop = target[0]
        sample, pixels = crop["data_samples"], crop["inputs"][0].long()
        crop_labels = sample.gt_sem_seg.data[0].long()
        kept, inside = crop_labels != VOID, sample.region.data[0] != VOID
        unblended = inside & torch.isin(pixels, torch.from_numpy(GREYS))
        agree = (pixels == torch.from_numpy(GREYS)[crop_labels.masked_fill(~kept, NO_LABEL)])[
            unblended
        ]
        assert agree.float().mean() > 0.99 and not kept[~inside].any()
        assert torch.equal(sample.soft_labels.data.argmax(0)[kept], crop_labels[kept])


@pytest.mark.parametrize(("probability", "low", "high"), [(0.0, 0, 0.1), (0.8, 0.7, 0.9)])
def test_crops_cover_rare_classes_uniformly(tmp_path, probability, low, high):
    labels = np.zeros((100, 200), np.int8)
    labels[0, 199], labels[60:66, 20:26] = 1, 2
    target, store = build_labelled_target(tmp_path, labels, scale=(200, 100), crop_size=(16, 16))
    target = target.with_pseudo_labels(store, void=VOID, anchor=(np.array([1, 2, 7]), probability))
    np.random.seed(0)
    maxima = np.array([target[0]["data_samples"].gt_sem_seg.data.max().item() for _ in range(200)])
    assert low <= (maxima > 0).mean() <= high and maxima.max() < VOID
    assert abs((maxima == 1).mean() - (maxima == 2).mean()) < 0.2


def test_classes_under_a_thousandth_of_the_predictions_are_rare():
    summary = RoundSummary("", [], [9979, 9, 12, 0], [], [])
    rare, probability = SegRounds(build_student("seg", 4)).get_crop_hints(summary)["anchor"]
    assert rare.tolist() == [1, 3] and probability == 0.8


@pytest.mark.parametrize(("soft", "pooled"), [(None, True), (0.25, False)])
def test_a_rounds_loss_is_the_mean_over_the_labelled_pixels(data_options, tmp_path, soft, pooled):
    options = {"model.labeller.soft": soft, "model.labeller.weigh_by_pool": pooled}
    runner = build_rounds_runner(
        data_options, tmp_path, {**options, "model.task.class_balance": 0.0}
    )
    model, pairs = runner.train(), runner.train_dataloader.dataset
    target = pairs.target.with_pseudo_labels(runner.train_loop.store, void=VOID)
    batch = pseudo_collate([{"source": pairs.source[i], "target": target[i]} for i in (0, 1)])
    batch["source"]["data_samples"][0].gt_sem_seg.data[:, :20] = VOID
    outputs, model.labeller.pool = [], (1, 4)
    model.student.decode_head.register_forward_hook(lambda *args: outputs.append(args[2].detach()))
    logs = take_step(model, batch, runner.optim_wrapper).logs

    losses = {}
    for (name, part), output in zip(batch.items(), outputs, strict=True):
        labels = torch.cat([sample.gt_sem_seg.data for sample in part["data_samples"]]).long()
        log_p = F.interpolate(output, (48, 48), mode="bilinear").log_softmax(1)
        log_p, probabilities = (
            log_p.movedim(1, -1)[labels != VOID],
            torch.eye(3)[labels[labels != VOID]],
        )
        if soft and name == "target":
            probabilities = torch.stack(
                [sample.soft_labels.data for sample in part["data_samples"]]
            )
            probabilities = F.normalize(probabilities.movedim(1, -1)[labels != VOID].float(), p=1)
        losses[name] = -(probabilities * log_p).sum(1)
    pool = torch.cat([losses["source"], *[losses["target"]] * 4])
    expected = pool.mean() if pooled else losses["source"].mean() + losses["target"].mean()
    assert logs["loss_source"] + logs["loss_target"] == pytest.approx(float(expected), rel=1e-4)
    assert logs["loss_regulariser"] == pytest.approx(float(-0.1 * log_p.mean()), rel=1e-4)


def test_the_regulariser_is_weighted_like_the_labels_and_skips_pasted_pixels():
    logits = torch.tensor([[0.5, 0.9, 0.6, 0.7], [0.5, 0.1, 0.4, 0.3]]).log().view(1, 2, 1, 4)
    weights, pasted = torch.tensor([[[0.5, 0.5, 1, 0]]]), torch.tensor([[[0, 0, 1, 0]]]).bool()
    term, output = SegRegulariser("mrl2", ["mixed"]), Output({"": Logits(logits)}, None, None)
    assert term.weight == 0.025
    loss = term(MixedView(None, weights=weights, from_source=pasted), output)[""]
    assert loss == pytest.approx(0.5 * (0.5 + 0.82) / 2)
    assert term(View(None, weights=0 * weights), output)[""] == 0


def test_a_cityscapes_images_soft_labels_fit_2_mb_even_as_noise(tmp_path):
    random = torch.Generator().manual_seed(0)
    labels = torch.randint(19, (1, 1024, 2048), generator=random)
    coarse = torch.rand(1, 19, 128, 256, generator=random)
    probabilities = coarse.repeat_interleave(8, 2).repeat_interleave(8, 3)
    arrays = SegRounds(build_student("seg", 19)).compress_soft_labels(probabilities, labels >= 0)
    store = PseudoLabelStore(tmp_path, 1)
    store.write_batch([0], {"labels": labels.numpy().astype(np.int8), **arrays})
    assert (tmp_path / "0.npz").stat().st_size <= 2_000_000
    expected = 255 * coarse[0] / coarse[0].amax(0)
    assert (torch.from_numpy(store[0].shares) - expected).abs().max() < 0.51


def test_deeplabv2_sums_four_dilated_convolutions_at_stride_8(benchmarks):
    student = MODELS.build(load_config("crst/gta2cs_cbst.py", DEEPLAB).model).student.train()
    (features,) = student.backbone(torch.randn(1, 3, 200, 224))
    expected = sum(
        F.conv2d(features, branch.weight, branch.bias, padding=dilation, dilation=dilation)
        for branch, dilation in zip(student.decode_head.conv_seg, (6, 12, 18, 24), strict=True)
    )
    assert expected.shape == (1, 19, 25, 28)
    torch.testing.assert_close(student.decode_head([features]), expected)
    norms = [m for m in student.modules() if isinstance(m, torch.nn.BatchNorm2d)]
    assert norms and not any(m.training or m.weight.requires_grad for m in norms)


def test_resnet38_has_model_a1s_layers():
    with torch.device("meta"):
        network = ResNet38().train()
        assert network(torch.zeros(1, 3, 500, 500))[0].shape == (1, 4096, 63, 63)
    layers = [
        (m.out_channels, m.kernel_size[0], m.stride[0], m.dilation[0])
        for name, m in network.named_modules()
        if isinstance(m, torch.nn.Conv2d) and "branch1" not in name
    ]
    expected = [(64, 3, 1, 1)]
    for width, blocks in ((128, 3), (256, 3), (512, 6)):
        expected += [(width, 3, 2, 1)] + [(width, 3, 1, 1)] * (2 * blocks - 1)
    expected += [(512, 3, 1, 1), (1024, 3, 1, 2)] + [(512, 3, 1, 2), (1024, 3, 1, 2)] * 2
    for width in (512, 1024):
        expected += [(width, 1, 1, 1), (2 * width, 3, 1, 4), (4 * width, 1, 1, 1)]
    assert layers == expected and len(layers) == 37  # the 38th is ImageNet's classifier
    assert (network.b6.dropout.p, network.b7.dropout.p) == (0.3, 0.5) and not network.bn7.training


def test_image_list_selects_a_cityscapes_subset(benchmarks, tmp_path):
    list_path, name = tmp_path / "list.txt", "ulm_00000{}_000019_leftImg8bit.png"
    lines = f"leftImg8bit/train/ulm/{name.format(2)}\tgtFine/x.png\r\n\r\n{name.format(0)}\r\n"
    list_path.write_text(lines, encoding="utf-8-sig")
    settings = {"root": "cityscapes", "split": "train", "scale": (8, 8), "labelled": False}
    target = Cityscapes(image_list=str(list_path), **settings)
    assert [target.get_data_info(i)["name"][-8] for i in range(len(target))] == ["0", "2"]
    list_path.write_text(name.format(7))
    with pytest.raises(UserError, match="ulm_000007"):
        Cityscapes(image_list=str(list_path), **settings)


class CallbackHook(Hook):
    def __init__(self, callback):
        self.callback = callback

    def before_train_iter(self, runner, **kwargs):
        self.callback()


def test_round_length_depends_on_pool_and_source_stage_has_separate_rates(benchmarks, tmp_path):
    options = {key: value for key, value in SMALL_ROUNDS.items() if "train_cfg" not in key}
    options |= {
        "model.student.backbone.depth": 18,
        "model.student.backbone.base_channels": 2,
        "model.student.decode_head.in_channels": 16,
        "train_cfg.source_steps": 2,
        "train_cfg.source_portion": {"first": 1 / 3, "step": 1 / 3, "most": 1.0},
        "train_cfg.pictures": 0,
        "work_dir": str(tmp_path),
    }
    runner = SelfTrainingRunner.from_cfg(load_config("crst/gta2cs_mrkld.py", options))
    rates = []
    runner.register_hook(CallbackHook(lambda: rates.append(runner.optim_wrapper.get_lr()["lr"])))
    runner.train()
    # Two epochs at two images a step: 1, 2 and 3 of the source, each with the target's 3.
    assert [len(runner.train_loop.get_round_steps(index)) for index in range(3)] == [4, 5, 6]
    assert sorted(rates[0]) == pytest.approx([7.5e-4, 2.5e-3])
    assert sorted(rates[2]) == sorted(rates[-1]) == pytest.approx([1.5e-4, 5e-4])
    assert run_mmplda_command("train", tmp_path / "config.py", "--resume") == 0
    assert read_run_results(tmp_path)["iteration"] == 17


def test_resumed_source_stage_keeps_its_stored_length(tmp_path, monkeypatch):
    meta = {"iter": 10, "clock": {"step": 10, "total": 100, "adapting_from": 90}}
    monkeypatch.setattr(
        resuming,
        "read_checkpoint",
        lambda *_, **__: {"meta": meta, "optimizer": {}, "state_dict": {}},
    )
    options = {"train_cfg.max_iters": 100, "load_from": "iter_10.pth", "work_dir": str(tmp_path)}
    cfg = load_config("crst/gta2cs_mrkld.py", options)
    resuming.restore_resume_settings(cfg, Run(tmp_path))
    assert cfg.train_cfg.burn_in == 0.9
