import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate

from cls_helpers import write_class_directories
from helpers import take_step
from mmplda.core import compute_soft_labels
from mmplda.data.pseudo_labels import PseudoLabelStore
from rounds_helpers import build_rounds_runner


@pytest.mark.parametrize("soft", [None, 0.25])
def test_a_rounds_loss_equals_the_formula_on_the_kept_images(tmp_path, soft):
    options = {"model.labeller.soft": soft, "model.labeller.weigh_by_pool": True}
    runner = build_rounds_runner(
        write_class_directories(tmp_path / "data", 13), tmp_path / "run", options
    )
    model, pairs = runner.train(), runner.train_dataloader.dataset
    store = PseudoLabelStore(tmp_path / "labels", model.labeller.batch_size)
    summary = model.labeller.label(pairs.target, 3, 0.5, store, 0)
    whole = model.labeller.get_labelling_dataset(pairs.target)
    scores = model.labeller.log_scores(pseudo_collate([whole[i] for i in range(39)]))
    thresholds = torch.tensor(summary.log_thresholds)
    ratios = scores.exp() / thresholds.exp()
    probabilities, kept = torch.eye(3)[ratios.argmax(1)], ratios.amax(1) >= 1 - 1e-6
    if soft:
        probabilities, kept = compute_soft_labels(scores, thresholds, soft)
    assert summary.images == np.flatnonzero(kept).tolist()

    indices = summary.images[-4:]  # of the second file too
    target = pairs.target.with_pseudo_labels(store)
    batch = pseudo_collate(
        [{"source": pairs.source[n], "target": target[i]} for n, i in enumerate(indices)]
    )
    outputs, model.labeller.pool = [], (30, 10)
    model.student.head.register_forward_hook(lambda *args: outputs.append(args[2].detach()))
    logs = take_step(model, batch, runner.optim_wrapper).logs
    source, target = outputs[0].log_softmax(1).split(4)
    labels = [sample.gt_label.item() for sample in batch["source"]["data_samples"]]
    assert logs["loss_source"] == pytest.approx(
        float(-0.75 * source[range(4), labels].mean()), rel=1e-5
    )
    expected = -0.25 * (probabilities[indices] * target).sum(1).mean()
    assert logs["loss_target"] == pytest.approx(float(expected), rel=3e-3)
    assert logs["loss_regulariser"] == pytest.approx(float(-0.1 * target.mean()), rel=1e-5)
