"""The types and string arguments that a config from a run, an export or a sweep file may use.

The OpenMMLab releases are pinned, so these lists describe code that does not change.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mmengine import registry
from mmengine.registry import Registry


class AllowedTypes(NamedTuple):
    """The types that one section of a config may name, besides mmplda's and the user's own.

    Attributes:
        registries: Where the section's types are looked up.
        prefixes: The allowed packages, modules and classes, by their qualified names.
    """

    registries: Sequence[Registry]
    prefixes: Sequence[str]


def _prefix_all(package: str, names: str) -> list[str]:
    return [f"{package}.{name}" for name in names.split()]


MODEL_TYPES = AllowedTypes(
    (registry.MODELS, registry.TASK_UTILS, registry.WEIGHT_INITIALIZERS),
    [
        *("torch.nn.modules", "mmcv.cnn", "mmcv.ops", "mmengine.utils.dl_utils"),
        *_prefix_all("mmengine.model", "base_model.data_preprocessor weight_init"),
        *_prefix_all("mmseg.models", "assigners backbones data_preprocessor decode_heads"),
        *_prefix_all("mmseg.models", "losses necks segmentors"),
        "mmseg.structures.sampler",
        *_prefix_all("mmdet.models", "backbones data_preprocessors dense_heads detectors"),
        *_prefix_all("mmdet.models", "layers losses necks roi_heads seg_heads"),
        *_prefix_all("mmdet.models.task_modules", "assigners coders prior_generators samplers"),
        *_prefix_all("mmpretrain.models", "backbones classifiers.image heads losses necks"),
        *_prefix_all("mmpretrain.models", "peft utils"),
    ],
)
_DATA_TYPES = AllowedTypes(
    (registry.DATA_SAMPLERS, registry.FUNCTIONS, registry.TRANSFORMS, registry.DATASETS),
    [
        *_prefix_all("mmengine.dataset", "sampler utils"),
        *_prefix_all("mmcv.transforms", "processing wrappers"),
        "mmseg.datasets.transforms.transforms",
        *_prefix_all("mmdet.datasets.transforms", "augment_wrappers colorspace geometric"),
        "mmdet.datasets.transforms.transforms",
        *_prefix_all("mmpretrain.datasets.transforms", "auto_augment processing"),
    ],
)
_METRIC_TYPES = AllowedTypes(
    (registry.METRICS,),
    [
        "mmseg.evaluation.metrics.iou_metric",
        "mmdet.evaluation.metrics.voc_metric",
        "mmpretrain.evaluation.metrics.single_label",
    ],
)
_OPTIMIZER_TYPES = AllowedTypes(
    (
        *(registry.OPTIMIZERS, registry.OPTIM_WRAPPERS),
        *(registry.OPTIM_WRAPPER_CONSTRUCTORS, registry.PARAM_SCHEDULERS),
    ),
    ["torch.optim", "mmengine.optim"]
    + [f"{package}.engine.optimizers" for package in ("mmseg", "mmdet", "mmpretrain")],
)
_HOOK_TYPES = AllowedTypes(
    (registry.HOOKS,),
    _prefix_all("mmengine.hooks", "early_stopping_hook ema_hook empty_cache_hook iter_timer_hook")
    + _prefix_all("mmengine.hooks", "logger_hook param_scheduler_hook runtime_info_hook")
    + _prefix_all("mmengine.hooks", "sampler_seed_hook sync_buffer_hook"),
)
_LOGGING_TYPES = AllowedTypes(
    (registry.VISUALIZERS, registry.VISBACKENDS, registry.LOG_PROCESSORS),
    [
        *("mmengine.visualization.visualizer", "mmengine.runner.log_processor"),
        *_prefix_all("mmengine.visualization.vis_backend", "LocalVisBackend WandbVisBackend"),
        "mmengine.visualization.vis_backend.TensorboardVisBackend",
    ],
)
_LOOP_TYPES = AllowedTypes(
    (registry.LOOPS, *_DATA_TYPES.registries),  # RoundLoop.source_stage holds a loader's settings
    ["mmengine.runner.loops", *_DATA_TYPES.prefixes],
)
NO_TYPES = AllowedTypes((), ())

# By a pattern of the top-level key.
TYPES_BY_SECTION: Mapping[str, AllowedTypes] = {
    "model": MODEL_TYPES,
    "*_dataloader": _DATA_TYPES,
    "*_evaluator": _METRIC_TYPES,
    "optim_wrapper": _OPTIMIZER_TYPES,
    "param_scheduler": _OPTIMIZER_TYPES,
    "*_hooks": _HOOK_TYPES,
    "visualizer": _LOGGING_TYPES,
    "log_processor": _LOGGING_TYPES,
    "*_cfg": _LOOP_TYPES,
}

# Values of ``type`` that are in no registry, by a pattern of the key that holds their dict.
UNREGISTERED_TYPES: Mapping[str, Sequence[str]] = {
    "nms": ("nms", "soft_nms"),  # mmcv passes this one to eval
    "dqs_cfg": ("nms", "soft_nms"),
    "roi_layer": (
        *("RoIAlign", "SimpleRoIAlign", "RoIPool"),
        *("DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"),
    ),
    "targets": ("qkv", "proj", "q", "k", "v"),  # mmpretrain's LoRA
    "*_trans": ("conv", "interpolation_conv", "last_conv"),
    "adapt_cfg": ("dilation", "offset"),
    "augments": ("Mixup", "CutMix", "ResizeMix"),
    "clip_grad": ("norm", "value"),
}

# The arguments that name a path or a URL, by a pattern of their type. Each is only read: by
# mmplda's image and label readers, or by torch's safe loader. No output path is listed.
PATH_ARGUMENTS: Mapping[str, Sequence[str]] = {
    "mmplda.*": ("root", "image_list", "label_dirs", "pretrained", "weights", "teacher"),
    "*": ("checkpoint", "pretrained", "load_from"),
}

# The arguments that hold the user's own text, such as class names.
TEXT_ARGUMENTS = frozenset(
    "classes ids image_suffix label_suffix weights_classes leave_out domain split mean_pattern "
    "architecture processor project entity group tags notes job_type".split()
)

# The arguments that hold a name with dots, such as a submodule's. None is used as a type.
NAME_ARGUMENTS = frozenset(
    "activation_checkpointing arch data_src frozen_exclude log_name model_name monitor name "
    "prefix sites".split()
)

# The arguments whose string selects an option, such as ``mode="bilinear"``. It may have no dot,
# because some become a type: mmcv would import and call ``padding_mode="os.system"``.
OPTION_ARGUMENTS = frozenset(
    # mmplda and mmengine
    "average backend collect_device coral estimator eval_mode iou_metrics items kind log_level "
    "method_name metric mp_start_method multiprocessing_context num_workers part priority resume "
    "rule strategy task tune value_range view views window_size "
    # networks
    "act_layer add_extra_convs aggregation anchor_type attention_type backbone_arch "
    "bbox_norm_type bbox_reg_loss_type bias block bottleneck_type box_format conv_bias "
    "distribution ffn_type fusion_mode fusion_types global_block_type global_pool graph_conv_type "
    "input_transform interpolate_mode iou_mode kernel layer loss_key loss_name loss_type "
    "map_location method mode nonlinearity norm_layer norm_type order out_type padding "
    "padding_mode patch_pad paths pool_mode pooling_type position postfix predict_box_type "
    "psa_type query_scale_type readout_type reduction refine_type semantic_fusion stats_mode "
    "stdc_type style transform_method upsample_mode "
    # transforms
    "color_format crop_type direction edge format gt_bboxes img interpolation label_fields "
    "magnitude_key magnitude_std policies resize_type".split()
)
