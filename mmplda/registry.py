"""The registries for user components. Importing this module also makes OpenMMLab importable.

Built-in components are imported on first lookup, so a command loads only the framework it needs.
"""

from mmplda.openmmlab.registries import *  # noqa: F403

# isort: split
from mmengine.registry import DefaultScope

import mmplda.distillation
import mmplda.evaluation.hook
import mmplda.inference.export
import mmplda.training  # noqa: F401
from mmplda.openmmlab.registries import IMPORTERS
from mmplda.tasks import TASK_BY_FRAMEWORK, get_task_spec


def _import_current_task() -> None:
    scope = DefaultScope.get_current_instance()
    if scope and scope.scope_name in TASK_BY_FRAMEWORK:
        get_task_spec(scope.scope_name)


def _import_encoder() -> None:
    from mmplda.models import encoder  # noqa: F401


def _import_dinov2() -> None:
    from mmplda.models import dinov2, vit_adapter  # noqa: F401


def _import_library_models() -> None:
    from mmplda.models.libraries import (  # noqa: F401
        onnx_models,
        python_modules,
        timm_models,
        torchvision_models,
        transformers_models,
    )


def _import_all_tasks() -> None:
    for task in TASK_BY_FRAMEWORK.values():
        get_task_spec(task)


IMPORTERS.extend([_import_current_task, _import_encoder, _import_library_models])
IMPORTERS.extend([_import_dinov2, _import_all_tasks])
