"""Looks up the published scores of a config in the model index."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import yaml
from mmengine.config import Config

from mmplda.config.links import resolve_references
from mmplda.config.loader import merge_options, read_config
from mmplda.openmmlab.package_configs import CONFIGS

_DATASET_KEYS = ("type", "domain", "fog_density", "polygons_only", "tta_scales")
_IGNORED_KEYS = ("pretrained", "with_cp")
_read_cached_config = cache(read_config)


def read_index() -> list[dict]:
    index = yaml.safe_load((CONFIGS.parent / "model-index.yml").read_bytes())
    files = (yaml.safe_load((CONFIGS.parent / name).read_bytes()) for name in index["Import"])
    return [model for content in files for model in content["Models"]]


def _normalise_config(node: Any) -> Any:
    if isinstance(node, Mapping):
        kept = {k: v for k, v in node.items() if v is not None and k not in _IGNORED_KEYS}
        return {key: _normalise_config(value) for key, value in kept.items()}
    return [_normalise_config(item) for item in node] if isinstance(node, list | tuple) else node


def describe_experiment(cfg: Config) -> dict:
    """Returns the network, method and data of ``cfg``, without the schedule, seed and paths."""
    cfg = resolve_references(cfg)
    pairs = cfg.train_dataloader.dataset
    sets = {"source": pairs.get("source"), "target": pairs.get("target")}
    sets["scored"] = (cfg.get("val_dataloader") or {}).get("dataset")
    specs = {name: {k: (data or {}).get(k) for k in _DATASET_KEYS} for name, data in sets.items()}
    return _normalise_config({"model": cfg.model, **specs, "sam": cfg.optim_wrapper.get("rho")})


def build_result_config(model: dict, result: dict) -> Config:
    cfg = Config(_read_cached_config(CONFIGS.parent / model["Config"]).to_dict())
    return merge_options(cfg, result.get("Options"))


class PublishedScore(NamedTuple):
    value: float
    per_class: Mapping[str, float] = {}


@cache
def _read_published_results(source: str) -> list[tuple[dict, dict]]:
    return [
        (describe_experiment(build_result_config(model, result)), result)
        for model in read_index()
        if f"mmplda.{model['Metadata']['Training Data']}" == source
        for result in model["Results"]
    ]


def _count_domains(experiment: dict) -> dict:
    """Returns the experiment with each dataset's domain names replaced by their count."""
    sets = {name: dict(experiment[name]) for name in ("source", "target", "scored")}
    for dataset in sets.values():
        domain = dataset.pop("domain", None)
        dataset["domains"] = len(domain) if isinstance(domain, list) else 1
    return {**experiment, **sets}


def find_published_scores(
    experiments: Sequence[dict], source_stage: bool = False
) -> dict[str, PublishedScore]:
    """Returns scores by paper: one experiment's, or the mean over all of a benchmark's settings.

    An experiment whose network, method or data differ from the paper's has no score.
    """
    distinct = {json.dumps(experiment, sort_keys=True) for experiment in experiments}
    count = len(distinct) if len(experiments) > 1 else None
    normalise = _count_domains if count else dict
    return {
        result["Paper"]: PublishedScore(
            next(iter(result["Metrics"].values())), result.get("Classes", {})
        )
        for published, result in _read_published_results(str(experiments[0]["source"].get("type")))
        if (result.get("Mean of"), result.get("Source stage", False)) == (count, source_stage)
        and all(normalise(published) == normalise(experiment) for experiment in experiments)
    }
