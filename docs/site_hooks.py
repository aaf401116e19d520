"""MkDocs hooks that bring the source, the tutorials and the changelog into the site."""

import re
import shutil
from pathlib import Path

import jupytext
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
TUTORIALS = {f"tutorials/{path.stem}.md": path for path in sorted(ROOT.glob("tutorials/*.py"))}


@event_priority(100)  # before mkdocstrings looks for the package
def on_config(config: MkDocsConfig) -> None:
    """Lay the source out as it is installed, and list the recipes and tutorials in the menu."""
    package = ROOT / "build" / "installed" / "factorgraph"
    shutil.rmtree(package, ignore_errors=True)
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "factorgraph", package, ignore=caches)
    for sibling in ("nodes", "schedules", "models"):
        shutil.copytree(ROOT / sibling, package / sibling, ignore=caches)

    index = (ROOT / "docs" / "gallery" / "index.md").read_text("utf-8")
    recipes = dict.fromkeys(["index.md", *re.findall(r"\]\(([\w-]+\.md)\)", index)])
    config.nav[-1:-1] = [
        {"Gallery": [f"gallery/{name}" for name in recipes]},
        {"Tutorials": list(TUTORIALS)},
    ]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add a page for each tutorial, and one for the changelog."""
    for page, path in TUTORIALS.items():
        notebook = jupytext.read(path)
        cells = [
            cell.source if cell.cell_type == "markdown" else f"```python\n{cell.source}\n```"
            for cell in notebook.cells
        ]
        files.append(File.generated(config, page, content="\n\n".join(cells)))
    changes = (ROOT / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changes))


def on_page_markdown(markdown: str, **_: object) -> str:
    """Point links to a tutorial's script at its page."""
    return re.sub(r"\]\((?:\.\./)?((?:\.\./)?(?:tutorials/)?\d\d_\w+)\.py\)", r"](\1.md)", markdown)
