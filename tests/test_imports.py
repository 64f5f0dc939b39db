import ast
import graphlib
import re
import subprocess
import sys

import pytest

from helpers import ROOT

# A package may import those on later lines only.
LAYERS = """
    __main__
    cli
    api
    research
    registry
    distillation
    evaluation
    tasks
    seg det cls
    recipes
    inference
    training
    engine
    models
    runs
    config drawing
    data
    capture
    core openmmlab progress
    version
    errors ranges start_up
"""
DEPTHS = {name: n for n, line in enumerate(LAYERS.splitlines()) for name in line.split()}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "mmplda").rglob("*.py")
}


def find_imports(source):
    """Yields the imported mmplda modules, including function-level and type-only imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in MODULES)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield from [module for module in (name, node.module) if module in MODULES][:1]


GRAPH = {module: set(find_imports(path.read_bytes())) for module, path in MODULES.items()}


def test_imports_in_functions_and_for_type_checkers_are_seen():
    source = """
if TYPE_CHECKING:
    from mmplda.engine.task import Task
def lazily():
    import mmplda.seg.tools
    from mmplda.runs import run
"""
    assert set(find_imports(source)) == {
        "mmplda.engine.task",
        "mmplda.seg.tools",
        "mmplda.runs.run",
    }


def get_layer(module):
    """Reading a stored config migrates it, and the migrations need TrainingProgress."""
    is_below_config = module in ("mmplda.runs.migrations", "mmplda.runs.training_progress")
    return "config" if is_below_config else module.split(".")[1]


def test_imports_respect_the_layer_order():
    for module, imported in GRAPH.items():
        assert "mmplda" not in imported, f"{module} imports the public names"
        for other in imported if module != "mmplda" else ():
            upper, lower = get_layer(module), get_layer(other)
            assert upper == lower or DEPTHS[upper] < DEPTHS[lower], f"{module} imports {other}"


def test_import_graph_is_acyclic():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(MODULES)


def test_only_framework_and_user_modules_are_imported_dynamically():
    by_string = re.compile("import_module|__import__")
    importers = {
        name for name, path in MODULES.items() if by_string.search(path.read_text("utf-8"))
    }
    assert importers == {
        "mmplda.openmmlab.deferred",
        "mmplda.openmmlab.opencv",
        "mmplda.config.custom_modules",
    }


FRAMEWORK_ATTRIBUTES = {
    *("backbone", "neck", "with_neck", "decode_head", "auxiliary_head", "rpn_head", "roi_head"),
    *("bbox_head", "head", "data_preprocessor", "test_cfg", "extract_feat", "encode_decode"),
}
# The adapters and the networks, and the code that edits a student's config.
FRAMEWORK_READERS = re.compile(
    r".*\.(models|adapters|recipes?|student_settings)\b.*|mmplda\.(det\.trace|runs\.migrations)"
)


def test_only_adapters_read_framework_attributes():
    for module, path in MODULES.items():
        for node in (
            () if FRAMEWORK_READERS.fullmatch(module) else ast.walk(ast.parse(path.read_bytes()))
        ):
            if isinstance(node, ast.Attribute) and node.attr in FRAMEWORK_ATTRIBUTES:
                owner = ast.unparse(node.value)
                assert re.search(r"adapter|^self$|^cfg\.", owner), f"{module}: {ast.unparse(node)}"


FRAMEWORKS = {"mmseg", "mmdet", "mmpretrain"}


def get_loaded_modules(code):
    """Returns the top-level modules loaded in a new interpreter after ``code``."""
    report = "import sys; print(*{name.split('.')[0] for name in sys.modules})"
    ran = subprocess.run(
        [sys.executable, "-c", f"{code}\n{report}"], check=True, stdout=subprocess.PIPE, text=True
    )
    return set(ran.stdout.split())


@pytest.mark.parametrize("module", ["mmplda", "mmplda.core", "mmplda.cli"])
def test_import_loads_no_framework(module):
    assert not {"mmengine", "mmcv", *FRAMEWORKS} & get_loaded_modules(f"import {module}")


@pytest.mark.parametrize(
    ("task", "framework"), [("seg", "mmseg"), ("det", "mmdet"), ("cls", "mmpretrain")]
)
def test_task_imports_only_its_framework(task, framework):
    code = f"""
import sys
import mmplda.{task}
from mmplda.config.loader import load_config, read_recipe
from mmplda.config.links import resolve_references
from mmplda.registry import MODELS
cfg = load_config(read_recipe("{task}", "demo", "plda", "demo")[0])
MODELS.build(resolve_references(cfg).model)
"""
    code += f"assert {FRAMEWORKS} & sys.modules.keys() == {{{framework!r}}}"
    code += " and 'transformers' in sys.modules"
    if task == "seg":  # its classes that need another framework are complete after lookup
        code += """
from mmseg.registry import MODELS
assert MODELS.get("Mask2FormerHead").__mro__[1].__module__.startswith("mmdet")
from mmseg.models import TIMMBackbone
assert TIMMBackbone("resnet10t", pretrained=False).timm_model
"""
    assert framework in get_loaded_modules(code)


def test_no_module_imports_what_windows_lacks():
    for path in (ROOT / "mmplda").rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {getattr(node, "module", None), *(alias.name for alias in node.names)}
                assert not names & {"fcntl", "resource", "pwd", "grp", "termios"}, path
