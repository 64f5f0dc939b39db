import re
import runpy

import pytest

from helpers import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def test_the_pages_hold_the_committed_figures():
    script = runpy.run_path(str(ROOT / "tools/write_results.py"))
    for page, tables in zip(script["PAGES"], (7, 2), strict=True):
        text = page.read_text(encoding="utf-8")
        assert text.count("<!-- end -->") == tables
        assert script["filled"](page) == text, "run tools/write_results.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
