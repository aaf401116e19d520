"""How graphs, steps and results show in a notebook: plain HTML, in which every name stays text.

Each display is a preview of bounded size, and says what it leaves out.
"""

import base64
import contextlib
import functools
import html
import io
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.errors import FactorGraphError
from factorgraph.plots import summaries
from factorgraph.plots.beliefs import plot_belief
from factorgraph.plots.canvas import literal
from factorgraph.plots.diagram import count_shapes
from factorgraph.plots.drawing import draw
from factorgraph.plots.parts import cases, parts_of
from factorgraph.plots.tables import as_html, sheets, table, written
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr

#: The most rows of a list, cells of a table, pictures of a result and shapes of a graph.
MOST_ROWS, MOST_CELLS, MOST_PICTURES, MOST_SHAPES = 40, 48, 3, 150


def graph(graph: Any) -> str:
    """Return a graph's picture, if it is small, and its variables and factors."""
    variables, factors = graph.variables, graph.factors
    found = [_heading(f"Graph of {len(variables):,} variables and {len(factors):,} factors")]
    with contextlib.suppress(FactorGraphError):  # a graph that is still being built may not hold
        if 0 < count_shapes(graph.template, {}) <= MOST_SHAPES:
            found.append(_picture("The factor graph", lambda ax: draw(graph, ax=ax), None))
    rows = ((x.name, x.kind, _labels(x), ", ".join(x.over)) for x in variables.values())
    found.append(_list(("variable", "kind", "size", "over"), rows, len(variables)))
    found.append(_folded("Factors", _list(("factor",), ([x] for x in factors), len(factors))))
    return "".join(found)


def posterior(posterior: Any) -> str:
    """Return a line for each belief, and pictures of the first few that run along time."""
    if posterior.lazy:  # looking at it must not compute it
        return _heading(repr(posterior))
    problem, rows, pictures = posterior.problem, [], list[str]()
    names = [name for name in posterior if not problem.settled(name)]
    for name in names[:MOST_ROWS]:
        try:
            belief = posterior[name]
        except FactorGraphError as error:
            rows.append((name, "", "", str(error)))
            continue
        sizes = {dim: belief.axes.sizes[dim] for dim in belief.dims}
        over = ", ".join(f"{dim} {size:,}" for dim, size in sizes.items())
        place = {dim: size - 1 if dim == TIME else 0 for dim, size in sizes.items()}
        where = ", ".join(belief.axes.label(dim, i) for dim, i in place.items())
        one = belief
        for dim, i in place.items():
            one = one.part(dim, slice(i, i + 1)) if sizes[dim] > 1 else one
        rows.append((name, over, where, _in_words(one.marginals())))
        if sizes.get(TIME, 0) > 1 and len(pictures) < MOST_PICTURES:
            pictures.append(_picture(name, functools.partial(plot_belief, belief)))
    return "".join(
        [
            _heading("Posterior", summaries.of_posterior(posterior)),
            _list(("variable", "over", "at", "belief"), rows, len(names)),
            *pictures,
        ]
    )


def policy(policy: Any) -> str:
    """Return a plan's first action and cost, its first law, and a picture of its gains."""
    found = [_heading(repr(policy), summaries.of_plan(policy)[2:])]
    for name in ("gain", "offset", "choice"):
        with contextlib.suppress(FactorGraphError):
            whole = getattr(policy, name)
            first = whole.isel({TIME: 0}, drop=True, missing_dims="ignore")
            first = first if hasattr(first, "data_vars") else first.to_dataset(name=name)
            found.append(_folded(f"The first {name}", _tables(first), True))
            if name == "gain" and whole.size and whole.sizes.get(TIME, 1) > 1:
                found.append(_picture("The gains", functools.partial(_gains, whole)))
    return "".join(found)


def fit(fit: Any, estimates: Mapping[str, float]) -> str:
    """Return how a fit ended, and its summary; or of many entries, the first few `estimates`."""
    title, *facts = (line.strip() for line in repr(fit).splitlines())
    found = _heading(title) + "".join(f"<p>{html.escape(fact)}</p>" for fact in facts)
    if len(estimates) <= MOST_ROWS:  # the errors of more could take long
        with contextlib.suppress(FactorGraphError):
            summary = fit.summary().reset_index()
            return found + _list(list(summary), summary.itertuples(index=False), len(summary))
    return found + _list(("parameter", "estimate"), estimates.items(), len(estimates))


def step(step: Any) -> str:
    """Return a step's result, then whatever else it gave, and what it read."""
    found = [_heading(step.title + " (replaced)" * step.replaced)]
    for kind, messages in (("gives", step.outputs), ("reads", step.inputs)):
        for name, message in messages.items():
            found.append(_folded(f"{kind} {name}", _tables(message), kind == "gives"))
    return "".join(found)


def _heading(title: str, facts: Iterable[tuple[str, str]] = ()) -> str:
    said = "".join(f"<br>{html.escape(name)}: {html.escape(text)}" for name, text in facts)
    return f"<p><strong>{html.escape(title)}</strong>{said}</p>"


def _folded(title: str, inside: str, shown: bool = False) -> str:
    return f"<details{' open' * shown}><summary>{html.escape(title)}</summary>{inside}</details>"


def _list(head: Sequence[str], rows: Iterable[Sequence[Any]], count: int) -> str:
    note = f"the first {MOST_ROWS} of {count:,}" * (count > MOST_ROWS)
    return table(head, itertools.islice(rows, MOST_ROWS), note) * bool(count)


def _tables(message: "xr.Dataset") -> str:
    return "".join(map(as_html, sheets(parts_of(message), MOST_CELLS)))


def _labels(variable: Any) -> str:
    if not variable.named:
        return str(variable.size or "")
    return ", ".join(map(str, variable.labels[:6])) + f", ... ({variable.size:,})" * (
        variable.size > 6
    )


def _in_words(found: "xr.Dataset") -> str:
    """Return the likeliest few states of one belief, or its first few components."""
    parts = parts_of(found)
    axes, values, _ = parts.get("probs") or parts.get("mean") or next(iter(parts.values()))
    values, labels = values.ravel(), axes[-1].labels if axes else ()
    named = len(labels) == len(values) and labels != ("0",)
    shown = np.argsort(-values, kind="stable")[:4] if "probs" in parts else range(len(values))[:4]
    texts = []
    for k in shown:
        text = written(values[k], 4)
        if "sd" in parts:
            sd = parts["sd"].values.ravel()[k]
            text = (
                f"{written(values[k])} \N{PLUS-MINUS SIGN} {written(sd, 3)}"
                if sd < np.inf
                else "flat"
            )
        texts.append(f"{labels[k]}: {text}" if named else text)
    return "; ".join(texts) + f"; and {len(values) - 4:,} more" * (len(values) > 4)


def _gains(gain: "xr.DataArray", ax: Any) -> None:
    axes, values, _ = parts_of(gain.to_dataset(name="gain"))["gain"]
    rows, names = values.reshape(len(values), -1), cases(axes[1:])
    ax.plot(rows[:, :10], label=[literal(name) for name in names[:10]])
    ax.set(xlabel="steps ahead", ylabel="gain" + f", 10 of {len(names):,}" * (len(names) > 10))
    ax.locator_params("x", integer=True)
    ax.legend(fontsize="small", frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))


def _picture(about: str, paint: Callable[[Any], Any], size: Any = (7, 1.9)) -> str:
    """Return an image of what `paint` draws, on a figure that pyplot never hears of."""
    from matplotlib.figure import Figure

    figure, file = Figure(size or (9, 5), layout="constrained" if size else None), io.BytesIO()
    paint(figure.add_subplot())
    figure.savefig(file, format="png", dpi=90, bbox_inches="tight", facecolor="white")
    data = base64.b64encode(file.getvalue()).decode()
    return f'<p><img alt="{html.escape(about)}" src="data:image/png;base64,{data}"></p>'
