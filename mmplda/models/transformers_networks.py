"""The vision models of Hugging Face's transformers as networks of ``Encoder``."""

import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from mmplda.errors import UserError
from mmplda.models.networks import Features, Network

_PROBE_SIZE = 224
_LEGACY_BACKBONE_KEYS = {"backbone", "use_timm_backbone"}


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_value, value))
    is_name = isinstance(value, str) and not {"/", ":"} & set(value)
    return is_name or isinstance(value, int | float | None)


def _select_architecture(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of a vision model's config that describe its architecture.

    Other keys can name a Hub kernel or another model, which transformers would download and run.
    """
    model_type = str(settings.get("model_type"))
    if model_type in transformers.CONFIG_MAPPING and model_type != "timm_wrapper":
        config_type = transformers.CONFIG_MAPPING[model_type]
        keys = inspect.signature(config_type).parameters.keys() | {"out_features", "out_indices"}
        if keys & {"num_channels", "backbone_config"}:
            keys -= {*transformers.PretrainedConfig().to_dict(), "use_pretrained_backbone"}
            keys |= _LEGACY_BACKBONE_KEYS if "backbone_config" in keys else set()
            keys = {key for key in keys & settings.keys() if "implementation" not in key}
            selected = {
                key: settings[key] for key in sorted(keys) if _is_plain_value(settings[key])
            }
            if "backbone_config" in keys and isinstance(settings["backbone_config"], Mapping):
                selected["backbone_config"] = _select_architecture(settings["backbone_config"])
            return {**selected, "model_type": model_type}
    raise UserError(f"A transformers model of type {model_type!r} is not an image model.")


def build_config(settings: Mapping[str, Any]) -> Any:
    """Returns a vision model's config from its architecture's keys alone."""
    selected = _select_architecture(settings)
    return transformers.CONFIG_MAPPING[selected.pop("model_type")](**selected)


def format_architecture(settings: Mapping[str, Any]) -> str:
    """Returns the JSON text from which ``build_config`` builds the model of ``settings``."""
    return json.dumps(_select_architecture(build_config(settings).to_dict()))


def read_settings(name: str) -> tuple[dict, dict]:
    """Returns the config and the image processor's settings of a directory or ``ID[@REVISION]``."""
    location, _, revision = (name, "", "") if Path(name).is_dir() else name.partition("@")
    version = {"revision": revision or None}
    try:
        settings = transformers.PretrainedConfig.get_config_dict(location, **version)[0]
        processor = transformers.ImageProcessingMixin.get_image_processor_dict(location, **version)
    except OSError as error:
        raise UserError(f"Cannot read the transformers model {name}: {error}") from error
    return settings, processor[0]


def get_normalisation(processor: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns the mean and the std that an image processor applies to RGB from 0 to 1."""
    mean, std = processor.get("image_mean"), processor.get("image_std")
    is_applied = mean and std and processor.get("do_normalize", True)
    return (mean, std) if is_applied else ([0.0] * 3, [1.0] * 3)


def read_architecture(name: str) -> tuple[str, Any, Any]:
    """Returns a Hub id's or directory's architecture as JSON, and its input's mean and std."""
    settings, processor = read_settings(name)
    return format_architecture(settings), *get_normalisation(processor)


@contextmanager
def suppress_output() -> Iterator[None]:
    """Hides transformers' progress bars, and its reports of unused keys."""
    logging = transformers.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def convert_state_dict(
    model_type: Any, config: Any, state: Mapping[str, Tensor], origin: str, **settings: Any
) -> dict[str, Tensor]:
    """Returns a file's ``state`` under the keys that ``model_type`` has in memory."""
    loading = {"state_dict": dict(state), "output_loading_info": True, **settings}
    try:
        with suppress_output():
            model, report = model_type.from_pretrained(None, config=config, **loading)
    except RuntimeError as error:
        raise UserError(
            f"{origin} does not fit {model_type.__name__}: {str(error)[:500]}"
        ) from error
    if missing := sorted(key for key in report["missing_keys"] if "num_batches" not in key):
        raise UserError(f"{origin} does not fit {model_type.__name__}: it lacks {missing[:5]}.")
    return model.state_dict()


class TransformersNetwork(Network):
    """A base model whose levels are its stages' outputs, or evenly spaced ones of a plain ViT."""

    def __init__(self, architecture: str, is_pooled: bool, level_count: int) -> None:
        self.config = config = build_config(json.loads(architecture))
        if config.sub_configs or "timm" in config.model_type:
            raise UserError(f"A model of type {config.model_type!r} is not an image backbone.")
        self.is_pooled, self.level_count = is_pooled, level_count
        self.model_type = cast(Any, transformers.MODEL_MAPPING[type(config)])
        # A ViT's pooling layer is in none of its classifiers' checkpoints.
        has_pooler = "add_pooling_layer" in inspect.signature(self.model_type).parameters
        self.settings = {"add_pooling_layer": False} if has_pooler else {}
        self.model = self.model_type(config, **self.settings)
        self.options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self.options["interpolate_pos_encoding"] = True
        patch_size = getattr(config, "patch_size", 1)
        self.patch_size = patch_size if isinstance(patch_size, int) else patch_size[0]
        self.min_size = 32 * getattr(config, "window_size", 1)  # Swin fails below one window
        side = max(_PROBE_SIZE, self.min_size) // self.patch_size * self.patch_size
        with torch.no_grad():  # the configs do not state their widths in one way
            self.model.eval()
            levels = self.run((torch.zeros(1, 3, side, side),), 0, 1)
        self.channels = [level.shape[1] for level in levels]

    def run(self, inputs: Features, start: int, stop: int) -> Features:
        output = self.model(inputs[0], **self.options)
        states = output.get("reshaped_hidden_states") or output.hidden_states
        if states[-1].ndim == 4:
            levels = tuple({state.shape[2:]: state for state in states}.values())  # one a stride
            pooled = levels[-1].mean((2, 3))
            pooled = F.layer_norm(pooled, pooled.shape[1:])
        else:
            grid = [side // self.patch_size for side in inputs[0].shape[2:]]
            depths = self.get_level_depths(len(states) - 1, self.level_count)
            tokens = [states[depth] for depth in depths[:-1]]
            levels = tuple(
                level[:, -grid[0] * grid[1] :].unflatten(1, grid).permute(0, 3, 1, 2)
                for level in (*tokens, output.last_hidden_state)
            )
            pooled = torch.cat([output.last_hidden_state[:, 0], levels[-1].mean((2, 3))], 1)
        return (pooled[..., None, None],) if self.is_pooled else levels

    def convert_weights(self, state: Mapping[str, Tensor], origin: str) -> Mapping[str, Tensor]:
        return convert_state_dict(self.model_type, self.config, state, origin, **self.settings)
