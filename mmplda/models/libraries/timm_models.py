"""timm's classifiers as students."""

from typing import Any

from mmplda.errors import UserError
from mmplda.models.libraries.base import LibraryModel, ModelDescription, TaskName
from mmplda.openmmlab.registries import MODELS


@MODELS.register_module()
class TimmModel(LibraryModel):
    """The classifier that ``timm.create_model(name)`` returns."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        import timm  # which takes seconds

        from mmplda.models.timm_networks import get_pretrained_config

        super().__init__(**kwargs)
        get_pretrained_config(name)  # rejects a name that would make timm read a Hub config
        self.model = timm.create_model(name, num_classes=self.num_classes)


def describe_timm_model(name: str, task: TaskName, weights: str | None) -> ModelDescription:
    """Returns the description of the timm model ``name``, with ``weights`` or else its own."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    from mmplda.models.timm_networks import get_pretrained_config

    if task != "cls":
        raise UserError(f"timm/{name} is a classifier. For {task}, give it as --backbone.")
    pretrained, classes = get_pretrained_config(name), None
    if not weights:
        if not (weights := pretrained.hf_hub_id or pretrained.url):
            raise UserError(f"timm has no weights for {name!r}. Give yours with --weights.")
        if subset := infer_imagenet_subset(pretrained.to_dict()):
            classes = list(ImageNetInfo(subset).label_descriptions())
    side = pretrained.input_size[-1]
    settings = {"type": "mmplda.TimmModel", "name": name, "task": task}
    settings |= {"input_side": side} if pretrained.fixed_input_size else {}
    return ModelDescription(settings, weights, classes, side, pretrained.mean, pretrained.std)
