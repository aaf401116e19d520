"""What every picture starts from: axes to draw on, and names that stay text."""

from typing import Any

import numpy as np

from factorgraph.errors import DataError


def literal(name: object) -> str:
    """Return a name that matplotlib shows as it is: no mathematics, and never hidden."""
    text = str(name).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def canvas(ax: Any, count: int = 1, stacked: bool = True) -> list[Any]:
    """Return `count` axes: those given, or new ones in a column or in rows of four."""
    if ax is not None:
        given = list(np.ravel(ax))
        if len(given) < count:
            raise DataError(
                f"This picture has {count} panels, but ax= gives {len(given)}. Pass one for each."
            )
        return given[:count]
    import matplotlib.pyplot as plt

    shape = (count, 1) if stacked else (-(-count // 4), min(count, 4))
    size = (8, 1.2 + 1.7 * count) if stacked else (0.8 + 3.4 * shape[1], 3 * shape[0])
    _, grid = plt.subplots(
        *shape, figsize=size, sharex=stacked, squeeze=False, layout="constrained"
    )
    for spare in grid.ravel()[count:]:
        spare.remove()
    return list(grid.ravel()[:count])


def drawn(axes: list[Any]) -> Any:
    """Return one axes as it is, and several as an array, as `plt.subplots` does."""
    return axes[0] if len(axes) == 1 else np.array(axes, object)
