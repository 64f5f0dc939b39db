"""Training data for a linear probe: the same batch at every step, with each domain's features."""

from collections.abc import Generator
from functools import cache
from itertools import repeat
from typing import Any

import torch
from mmengine.runner import Runner

from mmplda.data.loading import batch_by_shape, build_batch_loader
from mmplda.data.sampling import get_class_balanced_order
from mmplda.errors import UserError
from mmplda.models.view import View
from mmplda.openmmlab.registries import MODELS
from mmplda.progress import Stage
from mmplda.training.work_plan import BURN_IN, SCORING, TRAINING, plan_inference

_ENCODING = "Encoding"
_MIN_IMAGES_PER_CLASS = 8  # in a sample


class FullBatch:
    """Encodes a sample of each domain once, and has ``alignment`` turn it into the steps' batch.

    Args:
        max_image_count: The sample's size. With many classes it grows to 8 images for each. A
            labelled domain's classes are sampled round-robin.
    """

    def __init__(self, runner: Runner, pairs: Any, max_image_count: int, alignment: Any) -> None:
        if not (alignment and hasattr(runner.model.adapter, "embed_batch")):
            raise UserError(
                "train_cfg.most_images needs train_cfg.alignment and mmplda.UnitFeatures."
            )
        self.runner, self.domains, labeller = runner, pairs.domains, runner.model.labeller
        self.alignment = MODELS.build(alignment)
        class_count = len(pairs.metainfo["classes"])
        sample_size = max(max_image_count, _MIN_IMAGES_PER_CLASS * class_count)
        self._indices = {
            name: get_class_balanced_order(dataset, range(len(dataset)))[:sample_size]
            for name, dataset in self.domains.items()
            if dataset.labelled or labeller is not None
        }
        for name, indices in self._indices.items():
            if len(indices) < (image_count := len(self.domains[name])):
                runner.logger.info(
                    f"Training on {len(indices):,} of the {image_count:,} {name} images. "
                    f"For all, add --cfg-options train_cfg.most_images={image_count}"
                )
        if labeller is not None:
            labeller.use_target_size(len(pairs.target), class_count)

    def plan_stages(self, stages: dict[str, Stage]) -> None:
        """Adds the encoding to the progress bar. The steps are short, so their cost is measured."""
        for name in (BURN_IN, TRAINING):
            stages[name] = Stage(stages[name].item_count)
        image_count = sum(map(len, self._indices.values()))
        stages[_ENCODING] = plan_inference(next(iter(self.domains.values())), image_count)
        if scoring := stages.get(SCORING):
            encoded = {
                self.domains[n].checksums[i] for n in self._indices for i in self._indices[n]
            }
            checksums = self.runner.val_dataloader.dataset.checksums
            new_count = sum(checksum not in encoded for checksum in checksums)
            scoring.pixels_to_encode = new_count * scoring.max_item_pixels

    @torch.no_grad()
    def encode(self) -> dict[str, View]:
        """Returns each domain's N×C features, with the evaluation preprocessing."""
        model, loop, views = self.runner.model, self.runner.train_loop, {}
        model.student.eval()
        for name, indices in self._indices.items():
            dataset, features = self.domains[name], []
            images = dataset.with_pipeline(dataset.scoring_steps)
            batches = batch_by_shape(dataset, indices)
            for batch in build_batch_loader(images, batches, loop.dataloader.num_workers):
                with model.adapter.use_inference_precision(model.amp):
                    features.append(model.adapter.embed_batch(batch))
                loop.progress.advance(_ENCODING, len(features[-1]))
                loop.log_expected_time()
            views[name] = View(torch.cat(features))
            if dataset.labelled:
                views[name].labels = torch.from_numpy(dataset.labels[indices]).to(model.device)
        model.student.train()
        return views

    def iterate(self) -> Generator[list[dict], None, None]:
        """Encodes eagerly. Returns an endless generator of batches, aligned after the burn-in."""
        adapter, loop = self.runner.model.adapter, self.runner.train_loop
        burn_in_batch = self.alignment.fit(adapter, self.encode())
        get_batch = cache(lambda: self.alignment.align(adapter, loop.facts))
        return ([get_batch() if loop.clock.adapting else burn_in_batch] for _ in repeat(None))

    def iterate_labelled(self, adapter: Any) -> Generator[list[dict], None, None]:
        """Yields the batch of a source-only student indefinitely."""
        yield from repeat([self.alignment.get_labelled_batch(adapter)])
