"""Plotting beliefs along time or a plate, and the progress of an iterative schedule."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from factorgraph.errors import DataError, UnknownNameError
from factorgraph.plots.canvas import canvas, drawn, literal
from factorgraph.plots.messages import plot_message
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr

#: At most this many components get a panel, and this many series or states share one.
MOST_PANELS, MOST_SERIES = 8, 10
#: A band longer than this is drawn as its envelope over bins, which looks the same.
MOST_POINTS = 4000


class Plottable(Protocol):
    """What a plot needs of a `Belief`."""

    dims: tuple[str, ...]

    def marginals(self) -> "xr.Dataset":
        """Return ``probs``, or the ``mean`` and ``var`` of each component."""


def plot_belief(
    belief: Plottable,
    ax: Any = None,
    *,
    components: Sequence[Any] | None = None,
    sigmas: float = 2.0,
    truth: Any = None,
    label: str | None = None,
    **at: Any,
) -> Any:
    """Plot a belief: bands or state probabilities along time or a plate, or else its density.

    Parameters
    ----------
    belief
        Such as ``post["x"]``.
    ax
        Axes to draw on. Several components share a single one, or take one each.
    components
        The names of the components to show; by default the first eight.
    sigmas
        The half width of a band, in standard deviations.
    truth
        Values or state names to draw over the belief, with a row for each step.
    label
        What the legend calls a band, to tell it from others on the same axes.
    at
        Labels to select first, such as ``sensor=2``. Of the rest, ten members are drawn.
    """
    found = belief.marginals()
    for dim, chosen in at.items():
        if dim not in found.dims:
            raise UnknownNameError("dimension", dim, found.dims, " in the belief")
        if not isinstance(chosen, slice) and chosen not in found.indexes[dim]:
            raise UnknownNameError("label", chosen, found.indexes[dim], f" along {dim!r}")
    found = found.sel(at, drop=True)
    dims = [dim for dim in belief.dims if dim in found.dims]
    if "mean" not in found and "probs" not in found:
        return plot_message(found, ax=ax)
    along = TIME if TIME in dims else dims[-1] if dims else None
    if "mean" in found and along and truth is not None:
        found = _with_truth(found, along, truth, components)
    if "mean" in found and components is not None:
        found = _chosen(found, components)
    if along is None:
        return plot_message(found, ax=ax)
    if "mean" in found:
        return _bands(found, along, ax, sigmas, label)
    return _probabilities(found["probs"], along, dims, canvas(ax)[0], truth)


def plot_convergence(history: Any, ax: Any = None) -> Any:
    """Plot a number for each iteration, such as a free energy, above the size of its changes."""
    values = np.asarray(history, float)
    axes = canvas(ax, 2 if ax is None or np.size(ax) > 1 else 1)
    axes[0].plot(values, marker=".")
    axes[0].set_ylabel(literal(getattr(history, "name", None) or "value"))
    if len(axes) > 1:
        change = abs(np.diff(values, axis=0))
        axes[1].plot(range(1, len(values)), np.where(change > 0, change, np.nan), marker=".")
        axes[1].set(ylabel="size of change", yscale="log" if (change > 0).any() else "linear")
    axes[-1].set_xlabel("iteration")
    return drawn(axes)


def _chosen(found: "xr.Dataset", components: Sequence[Any]) -> "xr.Dataset":
    own = found["mean"].dims[-1]
    names = [components] if isinstance(components, str) else list(components)
    for name in names:
        if name not in found.indexes[own]:
            raise UnknownNameError("component", name, found.indexes[own], f" in {own!r}")
    return found.sel({own: names})


def _with_truth(found: "xr.Dataset", along: str, truth: Any, components: Any) -> "xr.Dataset":
    """Add true values, which have a column for each component or for each that is shown."""
    own, rows = found["mean"].dims[-1], _rows(truth, found.sizes[along])
    rows = rows.reshape(len(rows), -1)
    if components is not None and rows.shape[1] != found.sizes[own]:
        found = _chosen(found, components)
    if rows.shape[1] != found.sizes[own]:
        raise DataError(f"truth= has {rows.shape[1]} columns, but {own} has {found.sizes[own]}.")
    return found.assign(truth=((along, own), rows))


def _positions(array: "xr.DataArray", along: str, ax: Any) -> np.ndarray:
    """Return where each entry lies on the horizontal axis, and label that."""
    from matplotlib import dates, ticker

    index = array.get_index(along)
    ax.set_xlabel(literal(along))
    if hasattr(index, "to_timestamp"):
        index = index.to_timestamp()
    if index.dtype.kind == "m":
        index = index.total_seconds()
        ax.set_xlabel(literal(f"{along} (s)"))
    if index.dtype.kind == "M":
        index = index.tz_localize(None)  # as the clocks there read
        inches = ax.bbox.width / ax.figure.dpi
        locator = dates.AutoDateLocator(minticks=3, maxticks=max(7, round(1.7 * inches)))
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif index.dtype.kind in "iu":
        ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5], integer=True))
    if index.dtype.kind in "iufM":
        return np.asarray(index)
    widest = max(len(str(label)) for label in index[:100])
    every = -(-len(index) // int(np.clip(80 // (widest + 2), 2, 12)))
    ax.set_xticks(range(0, len(index), every), map(literal, index[::every]))
    return np.arange(len(index))


def _series(array: "xr.DataArray", others: Sequence[Any]) -> list[tuple[dict[Any, Any], str]]:
    """Return the first few combinations of some dimensions, each with a label."""
    found = []
    for index in itertools.islice(np.ndindex(*(array.sizes[d] for d in others)), MOST_SERIES):
        place = dict(zip(others, index, strict=True))
        found.append((place, ", ".join(f"{d}={array[d].values[i]}" for d, i in place.items())))
    return found


def _bands(found: "xr.Dataset", along: str, ax: Any, sigmas: float, label: str | None) -> Any:
    mean, own = found["mean"], found["mean"].dims[-1]
    std = found["var"] ** 0.5 if "var" in found else 0 * mean
    names = mean[own].values[:MOST_PANELS]
    together = ax is not None and np.size(ax) == 1 and len(names) > 1
    axes = canvas(ax, 1 if together else len(names))
    series = _series(mean, [dim for dim in mean.dims if dim not in (along, own)])
    for k, name in enumerate(names):
        each = axes[0 if together else k]
        title = str(own) if mean.sizes[own] == 1 and name == 0 else f"{own}[{name}]"
        title = str(name) if own == "joint" else title
        x = _positions(mean, along, each)
        for place, member in series:
            centre, width = (a.isel({**place, own: k}).values for a in (mean, sigmas * std))
            centre = np.where(np.isfinite(width), centre, np.nan)
            entry = literal(" ".join(filter(None, [label, title if together else "", member])))
            if along == TIME:
                (line,) = each.plot(x, centre, label=entry, linewidth=1.2)
                band = _envelope(x, centre - width, centre + width)
                each.fill_between(*band, color=line.get_color(), alpha=0.25, linewidth=0)
            else:
                each.errorbar(x, centre, np.nan_to_num(width, posinf=0), fmt="o", label=entry)
        if "truth" in found:
            each.plot(x, found["truth"][:, k], "k:", linewidth=1.2, label="truth" if k == 0 else "")
        each.set_ylabel(literal(own if together else title))
        if k == (len(names) - 1 if together else 0) and each.get_legend_handles_labels()[1]:
            each.legend(fontsize="small", frameon=False)
    for each in axes[:-1] if ax is None else ():
        each.set_xlabel("")
    return drawn(axes)


def _envelope(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, ...]:
    starts = np.arange(0, len(x), -(-len(x) // MOST_POINTS))
    return x[starts], np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)


def _probabilities(
    probs: "xr.DataArray", along: str, dims: Sequence[str], ax: Any, truth: Any
) -> Any:
    states = [dim for dim in probs.dims if dim not in dims]
    name = literal(", ".join(map(str, states)))
    if len(dims) == 2 and TIME not in dims and len(states) == 1:
        return _map(probs, dims, states[0], ax)
    others = [dim for dim in dims if dim != along]
    probs = probs.isel(dict.fromkeys(others, 0)).transpose(along, *states)
    if others:
        ax.set_title(literal(", ".join(f"{dim}={probs[dim].values}" for dim in others)))
    table, x = probs.values.reshape(len(probs), -1), _positions(probs, along, ax)
    labels = [", ".join(map(str, x)) for x in itertools.product(*map(probs.get_index, states))]
    starts = np.arange(0, len(x), -(-len(x) // MOST_POINTS))
    shown = np.add.reduceat(table, starts) / np.diff([*starts, len(x)])[:, None]
    codes = None if truth is None else [_code(labels, each) for each in _rows(truth, len(x))]
    if len(labels) > MOST_SERIES:
        mesh = ax.pcolormesh(x[starts], range(len(labels)), shown.T, cmap="Blues", vmin=0)
        ax.figure.colorbar(mesh, ax=ax, label="probability")
        ax.set_ylabel(name)
        if codes is not None:
            ax.plot(x, codes, "k:", drawstyle="steps-mid")
        return ax
    colours = [f"C{i}" for i in range(len(labels))]
    names = [literal(label) for label in labels]
    if along == TIME and len(x) > 1:
        ax.stackplot(x[starts], shown.T, labels=names, colors=colours, step="mid", alpha=0.8, lw=0)
        ax.margins(x=0)
    else:
        for column, below, label in zip(shown.T, (shown.cumsum(1) - shown).T, names, strict=True):
            ax.bar(x[starts], column, bottom=below, label=label)
    if codes is not None:
        ax.scatter(x, np.full(len(x), 1.06), c=[colours[k] for k in codes], marker="s", s=14, lw=0)
        ax.text(1.005, 0.95, "truth", transform=ax.transAxes, fontsize="small", va="center")
    ax.set(ylabel=f"P({name})", ylim=(0, 1 if codes is None else 1.12))
    ax.legend(fontsize="small", frameon=False, loc="center left", bbox_to_anchor=(1, 0.45))
    return ax


def _map(probs: "xr.DataArray", dims: Sequence[str], state: Any, ax: Any) -> Any:
    """Draw a grid of variables: the second state's probability if binary, else the best state."""
    binary = probs.sizes[state] == 2
    values = probs.isel({state: 1}) if binary else probs.argmax(state)
    label = f"P({state}={probs[state].values[1]})" if binary else f"most probable {state}"
    image = ax.imshow(values.transpose(*dims), vmin=0, vmax=probs.sizes[state] - 1)
    ax.figure.colorbar(image, ax=ax, label=literal(label))
    ax.set(ylabel=literal(dims[0]), xlabel=literal(dims[1]))
    return ax


def _rows(truth: Any, length: int) -> np.ndarray:
    rows = np.atleast_1d(np.asarray(truth))
    if len(rows) != length:
        raise DataError(f"truth= has {len(rows)} rows, but the belief has {length}.")
    return rows


def _code(labels: Sequence[str], state: Any) -> int:
    if str(state) not in labels:
        raise UnknownNameError("state", state, labels, " in the belief")
    return labels.index(str(state))
