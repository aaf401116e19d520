"""A labelled message as bars and curves, which matplotlib and the exported page both draw."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from factorgraph.labels import Axis
from factorgraph.plots.parts import ROWS, Part, cases, component, diagonal, heaviest, weights_of

#: Up to this many components get a panel each, and more share one as intervals.
MOST_PANELS = 12
#: At most this many curves share a panel, and this many bars. Its note says what is left out.
MOST_CURVES, MOST_BARS = 12, 512


class Bell(NamedTuple):
    """A Gaussian curve. A `std` of zero is a point, and an infinite one is flat."""

    label: str
    mean: float
    std: float
    weight: float = 1.0


class Curves(NamedTuple):
    """The bells of one component. Those of a `likelihood` peak at one."""

    title: str
    bells: list[Bell]
    likelihood: bool = False
    note: str = ""


class Bars(NamedTuple):
    """A bar for each label, `heights` (labels, layers), stacked from some `layers` if named."""

    title: str
    labels: list[str]
    heights: np.ndarray
    layers: tuple[str, ...] = ()
    note: str = ""


class Intervals(NamedTuple):
    """A mean and a standard deviation for each label."""

    title: str
    labels: list[str]
    mean: np.ndarray
    std: np.ndarray
    note: str = ""


Panel = Curves | Bars | Intervals


def panels(parts: Mapping[str, Part]) -> list[Panel]:
    """Return the pictures of the distribution that a message holds; none if it holds no such."""
    tables = [name for name in parts if name in ("probs", "likelihood") or name.startswith("P(")]
    tables = tables or ["weight"] * ("weight" in parts)
    found: list[Panel] = [bars(name, parts[name]) for name in tables if parts[name].axes]
    if "sd" in parts:
        found += _gaussians(parts, parts["mean"], parts["sd"].values, False)
    elif "peak" in parts and "precision" in parts:
        found += _gaussians(parts, parts["peak"], _widths(parts), True)
    return found


def bars(name: str, part: Part) -> Bars:
    """Return the bars of one part. Of too many, the largest are kept."""
    axes, layers = (part.axes[:-1], part.axes[-1].labels) if part.shares else (part.axes, ())
    heights = part.values.reshape(-1, len(layers) or 1).astype(float)
    kept = heaviest(abs(heights).sum(1).round(9), MOST_BARS)
    note = _note("first" if layers else "largest", len(kept), len(heights))
    dims = ", ".join(axis.name for axis in part.axes if not axis.name.startswith(f"{name}_"))
    title = f"{name}({dims})" if dims and not name.startswith("P(") else name
    return Bars(title, cases(axes, kept), heights[kept], tuple(layers), note)


def _widths(parts: Mapping[str, Part]) -> np.ndarray:
    """Cut a likelihood along each component, through its peak."""
    with np.errstate(divide="ignore"):
        std = 1 / np.sqrt(np.maximum(diagonal(parts["precision"], parts["peak"]), 0.0))
    pinned = "pinned" in parts and diagonal(parts["pinned"], parts["peak"]) > 0
    return np.where(pinned, 0.0, std)


def _gaussians(
    parts: Mapping[str, Part], centre: Part, std: np.ndarray, likelihood: bool
) -> list[Panel]:
    *modes, along = centre.axes or (Axis("value", ("0",)),)
    size = len(along.labels)
    mean, std = centre.values.reshape(-1, size), std.reshape(-1, size)
    if size > MOST_PANELS or (modes and modes[0].name == ROWS):
        kept = np.arange(min(mean.size, MOST_BARS))
        labels = cases([*modes, along] if size > 1 else modes, kept)
        title = f"likelihood of {along.name}" if likelihood else along.name
        note = _note("first", len(kept), mean.size)
        return [Intervals(title, labels, mean.ravel()[kept], std.ravel()[kept], note)]
    known = weights_of(parts, modes)
    weights = np.ones(len(mean)) if known is None else known.ravel()
    kept = heaviest(weights, MOST_CURVES)
    note = _note("first" if known is None else "heaviest", len(kept), len(mean))
    shown = list(zip(kept, cases(modes, kept), strict=True))
    return [
        Curves(
            component(along, k),
            [Bell(x, float(mean[i, k]), float(std[i, k]), float(weights[i])) for i, x in shown],
            likelihood,
            note,
        )
        for k in range(size)
    ]


def _note(which: str, kept: int, count: int) -> str:
    return f"only the {which} {kept:,} of {count:,}" if kept < count else ""
