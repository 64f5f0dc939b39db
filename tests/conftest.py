import gc
import os
from copy import deepcopy
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import settings
from mmengine.utils.dl_utils import collect_env

import mmplda.registry  # noqa: F401
from cls_helpers import write_cls_benchmarks
from det_helpers import write_foggy
from helpers import ROOT, write_benchmarks, write_seg_datasets
from mmplda.config import loader

# These run first, so that no worker is left with one of them at the end.
SLOWEST_FILES = {
    *("test_demo.py", "test_framework_models.py", "test_runs.py", "test_processes.py"),
    *("test_imports.py", "test_training.py", "test_weights.py", "test_your_model.py"),
}

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    gc.freeze()  # or each full collection would walk all of the frameworks' modules
    gc.set_threshold(50_000)
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))


def pytest_sessionfinish():
    gc.unfreeze()  # or nanobind reports triton's frozen types as leaked


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def private_feature_cache(tmp_path_factory, monkeypatch):
    """Some tests replace the backbone's code, which the cache's key does not cover."""
    get_directory = cache(lambda: tmp_path_factory.mktemp("features"))
    monkeypatch.setattr("mmplda.models.feature_cache.get_cache_directory", get_directory)


@pytest.fixture(scope="session", autouse=True)
def skip_fsync():
    """Disables fsync: no test simulates power loss, and hundreds write checkpoints."""
    with mock.patch("os.fsync"):
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_configs_and_environment():
    """Each shipped config is executed once, and the environment is described once."""
    execute_config, execute_once = loader._execute_config, cache(loader._execute_config)

    def execute_or_copy(path):
        is_shipped = path.is_relative_to(ROOT / "configs")
        return deepcopy(execute_once(path)) if is_shipped else execute_config(path)

    with (
        mock.patch.object(loader, "_execute_config", execute_or_copy),
        mock.patch("mmengine.runner.runner.collect_env", cache(collect_env)),
    ):
        yield


@pytest.fixture
def skip_weight_initialisation(monkeypatch):
    """For tests that build full-size networks, and read none of their values."""
    for name in ("kaiming_uniform_", "kaiming_normal_", "xavier_uniform_", "uniform_", "normal_"):
        monkeypatch.setattr(torch.nn.init, name, lambda tensor, *_, **__: tensor.detach().zero_())


@pytest.fixture(autouse=True)
def select_marked_device(request, monkeypatch):
    """Unmarked tests compare weights bit for bit, which only a CPU promises."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def benchmark_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("benchmarks")
    return write_cls_benchmarks(write_foggy(write_benchmarks(root)))


@pytest.fixture
def benchmarks(benchmark_files, monkeypatch):
    monkeypatch.setenv("MMPLDA_DATA", str(benchmark_files))
    return benchmark_files


@pytest.fixture
def data_options(tmp_path):
    return write_seg_datasets(tmp_path / "data")
