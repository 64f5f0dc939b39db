"""Reads weights from the Hugging Face Hub, or from a local snapshot of one of its repositories."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from mmplda.errors import UserError
from mmplda.runs.checkpoints import read_torch_file

HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>[\w./-]+))?")

# For an id with no revision, so that a publisher's new commit changes no result.
PINNED_REVISIONS = {
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-large": "47b73eefe95e8d44ec3623f8890bd894b6ea2d6c",
    "timm/resnet18.tv_in1k": "bbd144b3e5565108aad885f145491d11bc6ce807",
    "timm/resnet34.tv_in1k": "1b7b21cca82ff974d341713f777bf740c2db38c4",
    "timm/resnet50.tv_in1k": "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
}

_INDEX_SUFFIX = ".index.json"  # of the file that lists the shards
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_FILE_NAMES = [name + suffix for name in _WEIGHT_FILES for suffix in ("", _INDEX_SUFFIX)]


def _read_weights(file_name: str, get_path: Callable[[str], str | Path]) -> dict:
    """Returns the content of one weights file, or of all shards of an index file."""
    path = Path(get_path(file_name))
    if not file_name.endswith(_INDEX_SUFFIX):
        return read_torch_file(path)
    shard_names = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    shards = (read_torch_file(Path(get_path(name))) for name in shard_names)
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def find_snapshot_weights(directory: Path) -> str | None:
    """Returns the name of the weights file or the index in a snapshot, or None if it has none."""
    return next((name for name in _FILE_NAMES if (directory / name).is_file()), None)


def read_snapshot(directory: Path, file_name: str) -> dict:
    """Returns the weights of a local snapshot. ``file_name`` is from ``find_snapshot_weights``."""
    return _read_weights(file_name, directory.joinpath)


def download_weights(repository: str, revision: str | None) -> dict:
    """Returns a Hub repository's weights, cached if possible. Raises ``UserError`` on failure."""
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    revision = revision or PINNED_REVISIONS.get(repository)
    download = partial(hf_hub_download, repository, revision=revision)

    def is_cached(file_name: str) -> bool:
        return isinstance(try_to_load_from_cache(repository, file_name, revision=revision), str)

    try:
        for file_name in sorted(_FILE_NAMES, key=is_cached, reverse=True):
            try:
                download(file_name)
            except errors.RemoteEntryNotFoundError:  # only a 404 says that the name is wrong
                continue
            return _read_weights(file_name, download)
    except errors.GatedRepoError as error:
        raise UserError(
            f"{repository} is a gated repository. Accept its terms at "
            f"https://huggingface.co/{repository}, and log in with `hf auth login` or HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repository} has no revision {revision!r}.") from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"{repository} is neither a local path nor a public repository on the Hub. "
            "For a private one, log in with `hf auth login` or HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        if constants.HF_HUB_OFFLINE:
            cause = "offline mode is on (HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE)"
        else:
            detail = str(error.__cause__ or error).splitlines()[0]
            cause = f"the request to the Hub failed ({detail})"
        raise UserError(f"The weights are not in the local cache, and {cause}.") from error
    raise UserError(f"{repository} has none of {', '.join(_FILE_NAMES)}.")
