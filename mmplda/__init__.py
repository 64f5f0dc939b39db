"""Domain adaptation by self-training. OpenMMLab is imported on first access to an API name."""

from typing import TYPE_CHECKING, Any

from mmplda.errors import Preempted, UserError
from mmplda.version import __version__

if TYPE_CHECKING:
    from mmplda.api import Model, Prediction, Run, adapt, compare, distill, load, train

__all__ = ["Model", "Prediction", "Preempted", "Run", "UserError", "__version__"]
__all__ += ["adapt", "compare", "distill", "load", "train"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'mmplda' has no attribute {name!r}")
    from mmplda.core.randomness import preserve_rng_states

    with preserve_rng_states():  # importing OpenMMLab consumes random numbers
        from mmplda import api

    return getattr(api, name)
