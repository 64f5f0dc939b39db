"""Opens a run's checkpoints and data for analysis, outside of training."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from mmengine.dataset import pseudo_collate
from mmengine.evaluator import Evaluator
from mmengine.model import BaseModel
from torch.utils.data import DataLoader

from mmplda.data.dataset import ImageDataset
from mmplda.data.loading import build_scoring_loader
from mmplda.data.windows import WINDOW_SIZE, is_zoom
from mmplda.errors import UserError
from mmplda.inference.inference_model import InferenceModel
from mmplda.inference.stored import open_stored
from mmplda.models.adapter import create_adapter
from mmplda.openmmlab.registries import DATASETS, set_default_scope
from mmplda.runs.checkpoints import read_checkpoint
from mmplda.runs.run import Run
from mmplda.tasks import get_task_spec
from mmplda.training.scoring import evaluate


class LoadedRun(InferenceModel):
    """A run's model with its teacher and modeller, at any of its checkpoints."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.checkpoints = directory, Run(directory).checkpoints
        stored = open_stored(directory)
        sections = "train_dataloader", "val_dataloader", "held_out_dataloader", "val_evaluator"
        stored.validate_sections(*sections)
        set_default_scope(stored.cfg.default_scope)
        spec = get_task_spec(stored.cfg.default_scope)
        super().__init__(stored, spec)
        self.probe = spec.probe
        self._loaders: dict[str, DataLoader] = {}

    def _get_model_settings(self) -> dict:
        return {**self.cfg.model, "terms": {}}

    def load(self, path: Path) -> dict:
        """Loads the checkpoint's weights and returns its metadata."""
        checkpoint = read_checkpoint(path)
        self.network.load_weights(checkpoint, path)
        return checkpoint["meta"]

    def build_dataset(self, settings: dict) -> ImageDataset:
        """Returns the data set in test mode, without reading its labels."""
        overrides: dict = {"labelled": False, "scale": self.scale, "test_mode": True}
        if is_zoom(self.scale):  # large images in tiles, each domain at its own magnification
            tile_size = (WINDOW_SIZE // 2,) * 2
            overrides.update(scale=settings["scale"], tile_size=tile_size, windows=False)
        return DATASETS.build({**settings, **overrides})

    def get_target(self, directory: Path | None) -> dict:
        if directory:
            settings = {**self.get_image_settings(), "trained_on": None}
            return {"type": self.spec.dataset_type, "root": str(directory), **settings}
        if not (target := self.cfg.train_dataloader.dataset.get("target")):
            raise UserError(f"{self.directory} trained with no target. Name one with --target.")
        return target

    def iterate_batches(self, dataset: ImageDataset, max_images: int) -> Iterator[dict]:
        """Yields batches of up to ``max_images`` evenly spaced images, on the device."""
        count = min(len(dataset), max_images)
        indices = np.linspace(0, len(dataset) - 1, count).round().astype(int).tolist()
        for start in range(0, count, self.probe.BATCH_SIZE):
            samples = [dataset[index] for index in indices[start : start + self.probe.BATCH_SIZE]]
            yield self.network.cast_batch(pseudo_collate(samples))

    def score_set(self, network: BaseModel, loader: str) -> float | None:
        """Returns the task's metric on the config's ``loader`` section, or None if it is unset."""
        if not self.cfg.get(loader):
            return None
        if loader not in self._loaders:
            settings = self.cfg[loader]
            self._loaders[loader] = build_scoring_loader(settings, self.training_images, seed=0)
        task, evaluator = self.network.task, Evaluator(self.cfg.val_evaluator)
        predict = partial(task.predict, create_adapter(network))
        return evaluate(predict, self._loaders[loader], evaluator).get(task.metric)
