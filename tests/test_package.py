"""The layout holds, and what is installed is whole."""

import ast
import collections
import functools
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "factorgraph": set(),
    "nodes": {"nodes"},
    "schedules": {"schedules"},
    "models": {"nodes", "schedules", "models"},
}
FACE = {ROOT / "factorgraph" / name for name in ("__init__.py", "__main__.py")}


@functools.cache
def declarations(path):
    """Return a file's imports and classes, however deeply they are nested."""
    pending = [ast.parse(path.read_text("utf-8"))]
    for node in pending:
        pending += (x for x in ast.iter_child_nodes(node) if not isinstance(x, ast.expr))
    return [x for x in pending if isinstance(x, ast.Import | ast.ImportFrom | ast.ClassDef)]


def imported(path):
    for node in declarations(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_down_only(folder):
    forbidden = {"nodes", "schedules", "models"} - MAY_IMPORT[folder]
    for path in set((ROOT / folder).rglob("*.py")) - FACE:
        for name in imported(path):
            package, _, rest = name.partition(".")
            if package == "factorgraph":
                first = rest.partition(".")[0]
                assert first not in forbidden, f"{path} imports {name}"
                assert any(ROOT.glob(f"factorgraph/{first}*")) or first in MAY_IMPORT, (
                    f"{path} imports the face"
                )


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for path in (path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py")):
        for node in declarations(path):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path.relative_to(ROOT)))
    # The manual shows both: what a cost's `expansion` returns, and a term of a fit's surrogate.
    assert len(homes.pop("Quadratic")) == 2
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_a_small_problem_loads_no_heavy_library_and_compiles_nothing():
    script = """
import sys, numpy as np, factorgraph as fg
from factorgraph import models
np.asarray(fg.infer(models.linear_gaussian(1, 1, 1, 1), {"y": np.ones(50)})["x"])
heavy = {"numba", "llvmlite", "pgmpy", "matplotlib", "scipy", "xarray", "pandas"}
print(*sorted(heavy & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""


def test_the_wheel_holds_every_source_file_and_works_beside_a_users_models_py(tmp_path):
    source, site, home = tmp_path / "source", tmp_path / "site", tmp_path / "home"
    for folder in MAY_IMPORT:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    expected = {
        (
            Path("factorgraph")
            / path.relative_to(source / "factorgraph" if folder == "factorgraph" else source)
        ).as_posix()
        for folder in MAY_IMPORT
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    build = "import setuptools.build_meta as backend; backend.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("factorgraph/")} == expected
        wheel.extractall(site)
    home.mkdir()
    (home / "models.py").write_text("MINE = True")
    script = f"""
import sys; sys.path.insert(1, {str(site)!r})
import models, factorgraph.models
assert models.MINE and factorgraph.models.__file__.startswith({str(site)!r})
"""
    subprocess.run([sys.executable, "-c", script], cwd=home, check=True)


def test_the_regimes_demo_finds_the_last_recession_and_draws(tmp_path, monkeypatch, capsys):
    from factorgraph.__main__ import main

    monkeypatch.chdir(tmp_path)
    assert main(["demo", "regimes"]) == 0
    assert "2008Q1 to 2009Q2" in capsys.readouterr().out
    assert (tmp_path / "regimes.png").stat().st_size > 20_000
