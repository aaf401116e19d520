"""The picture of a closed loop: states, inputs, their limits, and modes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.errors import DataError, UnknownNameError
from factorgraph.plots.beliefs import MOST_SERIES
from factorgraph.plots.canvas import canvas, drawn, literal
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr

BELIEFS = ("_mean", "_std", "_probs")


def plot_loop(
    run: "xr.Dataset",
    names: Sequence[str] | None = None,
    ax: Any = None,
    limits: Mapping[str, Any] | None = None,
) -> Any:
    """Plot a result of `factorgraph.simulate`, with a panel for each variable.

    A real variable has the controller's belief as a band of two standard deviations, and its limits
    as dashed lines. A mode is a line through its states, over the controller's probabilities.

    Parameters
    ----------
    names
        The variables to show. By default all but the cost.
    ax
        One axes for each.
    limits
        More limits to draw, by name: a largest size, or a tuple (lower, upper).
    """
    if TIME not in getattr(run, "dims", ()) or not hasattr(run, "data_vars"):
        raise DataError(f"plot_loop takes the Dataset from fg.simulate, not {type(run).__name__}.")
    every = list(dict.fromkeys(_subject(run, str(name)) for name in run.data_vars))
    usual = [name for name in every if name != "cost"]
    usual.sort(key=lambda name: name in run and run[name].attrs.get("role") == "input")
    shown = [names] if isinstance(names, str) else list(names or usual)
    for name in (*shown, *(limits or ())):
        if name not in every:
            raise UnknownNameError("variable", name, every, " in the run")
    axes = canvas(ax, len(shown))
    for name, panel in zip(shown, axes, strict=True):
        truth, probs = run.data_vars.get(name), run.data_vars.get(name + "_probs")
        if probs is not None or (truth is not None and truth.dtype.kind != "f"):
            _modes(panel, truth, probs)
        else:
            _reals(panel, run, name, (limits or {}).get(name))
        panel.set_ylabel(literal(name))
    axes[-1].set_xlabel(TIME)
    return drawn(axes)


def _subject(run: "xr.Dataset", name: str) -> str:
    ending = next((x for x in BELIEFS if name.endswith(x)), "")
    return name.removesuffix(ending) if "role" not in run[name].attrs else name


def _columns(array: Any) -> np.ndarray:
    return array.transpose(TIME, ...).values.reshape(array.sizes[TIME], -1)


def _reals(panel: Any, run: "xr.Dataset", name: str, limits: Any) -> None:
    truth, mean, std = (run.data_vars.get(name + ending) for ending in ("", "_mean", "_std"))
    main: Any = mean if truth is None else truth
    times, values = run[TIME].values, _columns(main)
    labels = [main[dim].values for dim in main.dims if dim != TIME]
    style = "steps-post" if main.attrs.get("role") == "input" else "default"
    banded = mean is not None and std is not None and mean.size == main.size
    for k, at in zip(range(MOST_SERIES), np.ndindex(*map(len, labels)), strict=False):
        label = literal(", ".join(str(x[i]) for x, i in zip(labels, at, strict=True)))
        panel.plot(times, values[:, k], color=f"C{k}", lw=1.2, drawstyle=style, label=label)
        if banded:
            centre, width = _columns(mean)[:, k], 2 * _columns(std)[:, k]
            panel.fill_between(
                times, centre - width, centre + width, color=f"C{k}", alpha=0.2, lw=0
            )
    bounds = [main.attrs.get("lower"), main.attrs.get("upper")]
    if limits is not None:
        bounds += limits if isinstance(limits, tuple) else [np.negative(limits), limits]
    for level in {x for each in bounds if each is not None for x in np.ravel(each)}:
        if np.isfinite(level):
            panel.axhline(level, color="0.3", ls="--", lw=0.8)
    if values.shape[1] > 1:
        longest = max(map(len, panel.get_legend_handles_labels()[1]), default=0)
        panel.legend(fontsize="small", ncols=max(1, min(values.shape[1], 80 // (longest + 8))))


def _modes(panel: Any, truth: Any, probs: Any) -> None:
    states = [] if probs is None else probs[probs.dims[-1]].values.tolist()
    columns = [] if truth is None else _columns(truth).T[:MOST_SERIES].tolist()
    states += sorted({x for each in columns for x in each if x is not None} - {*states}, key=str)
    if probs is not None and probs.ndim == 2:
        cells = probs[TIME].values, np.arange(probs.shape[1]), probs.values.T
        panel.pcolormesh(*cells, cmap="Blues", vmin=0, vmax=1.6, shading="nearest")
    for k, column in enumerate(columns):
        rows = [np.nan if x is None else states.index(x) for x in column]
        panel.plot(truth[TIME].values, rows, color=f"C{k + 1}", drawstyle="steps-mid")
    if len(states) <= 2 * MOST_SERIES:
        panel.set_yticks(range(len(states)), [literal(x) for x in states])
    panel.set_ylim(-0.5, len(states) - 0.5)
