"""Plotting one message, alone or over the one that it came from."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.errors import DataError
from factorgraph.plots.canvas import canvas, drawn, literal
from factorgraph.plots.panels import Bars, Bell, Curves, Intervals, Panel, bars, panels
from factorgraph.plots.parts import parts_of

if TYPE_CHECKING:
    import xarray as xr

#: The most labels along one axis, and in one legend.
MOST_TICKS, MOST_LAYERS = 32, 10
#: The most letters of one label, and of all those along an axis before they are turned.
MOST_LETTERS, LEVEL_LETTERS = 60, 30


def plot_message(
    message: "xr.Dataset",
    before: "xr.Dataset | None" = None,
    ax: Any = None,
    *,
    remark: str = "",
) -> Any:
    """Plot a message: probabilities as bars, and a curve for each component of a mixture.

    Where a panel cannot hold everything, its title says what it keeps.

    Parameters
    ----------
    message
        A labelled message, such as ``step.message``.
    before
        Another message about the same variables, drawn in grey behind it: the mixture before a
        collapse, say.
    ax
        Axes to draw on, one for each panel.
    remark
        Words to add to each panel's title.
    """
    parts = parts_of(message)
    numeric = (x for x in parts.items() if x[1].values.dtype.kind in "fiub" and x[1].values.size)
    found = panels(parts) or [bars(*each) for each in numeric]
    if not found:
        raise DataError(f"The message has no numbers to plot: it holds {list(message)}.")
    behind = [] if before is None else panels(parts_of(before))
    earlier = {panel.title: panel.bells for panel in behind if isinstance(panel, Curves)}
    axes = canvas(ax, len(found), stacked=False)
    if ax is None:
        _make_room(axes[0].figure, found)
    for panel, each in zip(found, axes, strict=True):
        title = "\n".join(filter(None, [panel.title, panel.note, remark]))
        each.set_title(literal(title), fontsize="medium")
        if isinstance(panel, Curves):
            _curves(each, panel, earlier.get(panel.title, []))
        elif isinstance(panel, Bars):
            _bars(each, panel)
        else:
            _intervals(each, panel)
    return drawn(axes)


def _make_room(figure: Any, found: Sequence[Panel]) -> None:
    """Enlarge a figure for labels that are many, or long enough to be turned."""
    every = [_shown(x.labels)[1] for x in found if not isinstance(x, Curves)]
    turned = [labels for labels in every if sum(map(len, labels)) > LEVEL_LETTERS]
    wider = max((0.2 * len(labels) - 2.4 for labels in turned), default=0.0)
    taller = max((0.075 * len(label) for labels in turned for label in labels), default=0.0)
    figure.set_size_inches(figure.get_size_inches() + np.array([max(wider, 0.0), taller]))


def _bars(ax: Any, panel: Bars) -> None:
    heights = np.where(np.isfinite(panel.heights), panel.heights, np.nan)
    places = np.arange(len(heights))
    if len(panel.layers) > MOST_LAYERS:
        image = ax.imshow(heights.T, cmap="Blues", vmin=0, aspect="auto", origin="lower")
        ax.figure.colorbar(image, ax=ax, label="probability")
        _ticks(ax.yaxis, panel.layers)
    elif panel.layers:
        below = heights.cumsum(1) - heights
        for k, name in enumerate(panel.layers):
            ax.bar(places, heights[:, k], bottom=below[:, k], label=literal(name))
        ax.legend(fontsize="small", frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    else:
        ax.bar(places, heights[:, 0], width=0.8 if len(places) <= MOST_TICKS else 1.0)
        if len(places) > MOST_TICKS:  # not every bar has its label, so name the tallest
            top = int(np.argmax(np.nan_to_num(heights)))
            ax.vlines(top, 0, heights[top, 0], linewidth=1)
            text = f"{panel.labels[top]}: {heights[top, 0]:.3g}"
            ax.text(top, heights[top, 0], literal(text), ha="center", va="bottom", fontsize="small")
            ax.margins(y=0.12)
    _ticks(ax.xaxis, panel.labels)


def _intervals(ax: Any, panel: Intervals) -> None:
    flat = ~np.isfinite(panel.std)
    mean, std = np.where(flat, np.nan, panel.mean), np.where(flat, 0.0, panel.std)
    ax.errorbar(range(len(mean)), mean, 2 * std, fmt="o", markersize=3)
    for k in np.flatnonzero(flat):
        ax.axvline(k, color="0.6", linestyle=":")
    ax.set_xlim(-0.5, len(mean) - 0.5)
    ax.set_ylabel("mean \N{PLUS-MINUS SIGN} 2 sd" + " (dotted: flat)" * bool(flat.any()))
    _ticks(ax.xaxis, panel.labels)


def _shown(labels: Sequence[str]) -> tuple[range, list[str]]:
    """Return the places that get a label, and those labels."""
    places = range(0, len(labels), 1 if len(labels) <= MOST_TICKS else -(-len(labels) // 12))
    every = (labels[k] for k in places)
    return places, [x if len(x) <= MOST_LETTERS else f"{x[:25]}...{x[-32:]}" for x in every]


def _ticks(axis: Any, labels: Sequence[str]) -> None:
    places, shown = _shown(labels)
    turn = 90 * (axis.axis_name == "x" and sum(map(len, shown)) > LEVEL_LETTERS)
    axis.set_ticks(places, map(literal, shown), rotation=turn)


def _curves(ax: Any, panel: Curves, earlier: Sequence[Bell]) -> None:
    grid = _grid([*panel.bells, *earlier])
    if earlier:
        parts = [_heights(bell, grid, panel.likelihood) for bell in earlier]
        ax.fill_between(grid, sum(parts), color="0.88", label="before")
        ax.plot(grid, np.transpose(parts), color="0.6", linewidth=0.7)
    for i, bell in enumerate(panel.bells):
        label = literal(bell.label or ("after" if earlier else ""))
        label += " (flat)" if bell.std == np.inf else ""
        if bell.std == 0:
            ax.axvline(bell.mean, color=f"C{i}", label=label)
        else:
            ax.plot(grid, _heights(bell, grid, panel.likelihood), color=f"C{i}", label=label)
    ax.set_ylabel("likelihood" if panel.likelihood else "density")
    ax.set_ylim(bottom=0)
    if ax.get_legend_handles_labels()[1]:
        ax.legend(fontsize="small", frameon=False)


def _grid(bells: Sequence[Bell]) -> np.ndarray:
    """Return points that resolve every curve, however narrow beside the others."""
    steps = np.linspace(-4, 4, 81)
    spread = [bell.mean + bell.std * steps for bell in bells if 0 < bell.std < np.inf]
    return np.unique(spread or [bell.mean + steps / 4 for bell in bells])


def _heights(bell: Bell, grid: np.ndarray, likelihood: bool) -> np.ndarray:
    if bell.std == 0:
        return np.zeros_like(grid)
    shape = np.exp(-0.5 * ((grid - bell.mean) / bell.std) ** 2)
    return shape if likelihood else bell.weight * shape / (bell.std * np.sqrt(2 * np.pi))
