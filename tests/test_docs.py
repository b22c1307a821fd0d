"""Every Python block of the README and the docs runs, and every link leads somewhere."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pytest

import vpcca

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    with pyro.get_param_store().scope():
        for block in blocks(page):
            exec(compile(block, str(page), "exec"), namespace)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text()
    methods = [
        name for name in vars(vpcca.DeepPCCA.__base__) if not re.match("_|set_.*_request", name)
    ]
    assert [name for name in [*vpcca.__all__, *methods] if name not in reference] == []
