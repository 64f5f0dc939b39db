"""What the adapters of all tasks share for a student that wraps a ``LibraryModel``."""

from collections.abc import Sequence
from pathlib import Path

from mmplda.models.adapter import StudentAdapter
from mmplda.models.libraries.base import Preprocessing
from mmplda.models.weights import extract_state_dict
from mmplda.ranges import Scale


class LibraryAdapter(StudentAdapter):
    """Comes before a task's adapter in the bases. The student's ``backbone`` is the whole model."""

    @property
    def num_classes(self) -> int:
        return self.backbone.num_classes

    @property
    def is_verified(self) -> bool:
        return False

    def get_default_mask_site(self) -> str:
        return f"backbone.{self.backbone.find_mask_site(self.create_blank_images())}"

    def convert_whole_model(self, content: dict, origin: str) -> dict:
        state = self.backbone.convert_weights(extract_state_dict(content), origin)
        return {f"backbone.model.{key}": tensor for key, tensor in state.items()}

    def save_native(
        self,
        directory: Path,
        classes: Sequence[str],
        scale: Scale,
        size: Sequence[int],
        crop_side: int | None,
    ) -> None:
        """Writes the files that the model's own library loads. See ``Preprocessing``."""
        preprocessor = self.student.data_preprocessor
        mean, std = (
            [round(value / 255, 6) for value in values.flatten().tolist()]
            for values in (preprocessor.mean, preprocessor.std)
        )
        inputs = Preprocessing(scale, size, crop_side, mean, std)
        self.backbone.save_native(directory, classes, inputs)
