"""Every example in the README, the docs and the tutorials runs."""

import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = sorted(ROOT.glob("tutorials/*.py"))
PUBLIC_MODULES = [
    "factorgraph",
    "factorgraph.models",
    "factorgraph.models.mosaic",
    "factorgraph.models.plants",
    "factorgraph.nodes",
    "factorgraph.plots",
    "factorgraph.schedules",
    "factorgraph.schedules.custom",
    "factorgraph.schedules.debugging",
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page)],
    ids=lambda page: page.relative_to(ROOT).as_posix().removeprefix("docs/"),
)
def test_the_examples_of_a_page_run_in_order(page):
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


@pytest.mark.parametrize("tutorial", TUTORIALS, ids=lambda path: path.name)
def test_a_tutorial_opens_as_a_notebook_and_runs(tutorial):
    assert {cell.cell_type for cell in jupytext.read(tutorial).cells} == {"markdown", "code"}
    runpy.run_path(str(tutorial), run_name="__main__")


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for target in re.findall(
            r"\]\((?!http)([^)#]+)", re.sub(r"`[^`]*`", "", page.read_text("utf-8"))
        ):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_api_reference_lists_every_public_name_once():
    listed = re.findall(r"^::: (\S+)", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)
    assert len(listed) == len(set(listed))
    shown = {(path.rpartition(".")[2], id(pkgutil.resolve_name(path))) for path in listed}
    for path in PUBLIC_MODULES:
        module = pkgutil.resolve_name(path)
        for name in module.__all__:
            value = getattr(module, name)
            assert inspect.ismodule(value) or (name, id(value)) in shown, f"{path}.{name}"
