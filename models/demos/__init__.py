"""What ``factorgraph demo`` runs. Each module has ``run(folder)``, which prints and draws."""

from pathlib import Path
from typing import TYPE_CHECKING

from factorgraph.files import naming, replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write(figure: "Figure", path: Path) -> None:
    """Save a picture, and say where."""
    with naming(path), replacing(path) as draft:
        figure.savefig(draft, dpi=110)
    print(f"  wrote {path}")
