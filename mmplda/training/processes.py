"""Starts and ends the process group of a launcher."""

import atexit

import torch
from mmengine.config import Config
from mmengine.dist import init_dist, is_distributed


def init_distributed(cfg: Config) -> None:
    if cfg.get("launcher", "none") == "none" or is_distributed():
        return
    if torch.cuda.is_available():
        init_dist(cfg.launcher, **cfg.get("env_cfg", {}).get("dist_cfg", {}))
    else:
        torch.distributed.init_process_group("gloo")  # mmengine's launchers assume a GPU
        # Its threads abort the process if they are still running when Python shuts down.
        atexit.register(torch.distributed.destroy_process_group)


def destroy_nccl_group() -> None:
    """Destroys an NCCL process group. Call it only on success: after an error it may deadlock."""
    if is_distributed() and torch.distributed.get_backend() == "nccl":
        torch.distributed.destroy_process_group()
