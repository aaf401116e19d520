"""The whole of a run in a few charts and tables: readings, beliefs, scores and plans."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import missing
from factorgraph.errors import FactorGraphError
from factorgraph.labels import Axis
from factorgraph.plots import summaries
from factorgraph.plots.parts import cases, component, parts_of
from factorgraph.plots.tables import written
from factorgraph.results.beliefs import Belief
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.debugging.diagnosis import KINDS, Finding
from factorgraph.schedules.debugging.page.readings import RunData
from factorgraph.schedules.debugging.page.records import Records
from factorgraph.stepping.cursor import Cursor
from factorgraph.variables import TIME, Variable

if TYPE_CHECKING:
    import xarray as xr

#: The most points along a chart. A longer series goes in bins, which keep their extremes.
MOST_POINTS = 1000
#: The most members of a batch or a plate that get charts, and the most charts of one variable.
MOST_MEMBERS, MOST_CHARTS = 4, 24
#: The most lines or states in one chart, and the most numbers for which there is a table too.
MOST_SERIES, MOST_TABULATED = 10, 512
TITLES = {
    "surprising": "Surprise, in standard deviations",
    "collapse": "Lost by collapsing, in nats",
    "flat": "Flat along some direction",
    "unsettled": "Largest change",
}


class Overview:
    """The `charts` and `cards` of a page's first view, with `notes` on what they leave out."""

    def __init__(
        self,
        cursor: Cursor,
        schedule: Any,
        readings: RunData,
        records: Records,
        findings: Sequence[Finding],
    ) -> None:
        self._problem, self._schedule, self._readings = cursor.problem, schedule, readings
        self._records, self._findings = records, findings
        self._start = readings.start + getattr(cursor.binding, "past", 0)
        self._facts: list[tuple[str, str]] = []
        self._axes: dict[str, dict[str, Any]] = {}
        self.charts: list[dict[str, Any]] = []
        self.cards: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def add(self, result: Any, scores: Mapping[str, "xr.DataArray"]) -> None:
        """Chart the scores of a diagnosis, the readings, and any posterior or plan."""
        variables = self._problem.template.variables
        self._scores(scores, ("unsettled",))
        if isinstance(result, Posterior):
            with contextlib.suppress(AttributeError):
                energy = result.free_energy
                self._lines("Free energy", energy, energy.dims[-1], edge="free energy")
        self._scores(scores, ("surprising",))
        graph = self._records.graph
        for name, (dims, values) in self._readings.items():
            listed = len(graph.members[name]) > 1 or missing(values).all()  # as evidence, if any
            if dims and not (name in graph.sparse and listed):
                word = "input" if variables[name].kind == "input" else "readings"
                self._values(variables[name], word, dims, values, observed=True)
        if isinstance(result, Posterior):
            self._facts = summaries.of_posterior(result)
            for name in result:
                if name not in self._readings or self._readings.is_inferred(self._problem, name):
                    self._belief(variables[name], result[name])
        elif isinstance(result, Explanation):
            self._explanation(result)
        elif hasattr(result, "task"):
            self._facts = summaries.of_plan(result)
            self._plan(result)
        self._scores(scores, ("collapse", "flat"))

    def content(self) -> dict[str, Any]:
        """Return the overview as the page's script reads it."""
        problem = self._problem
        sizes = ", ".join(f"{dim} {size:,}" for dim, size in problem.axes.sizes.items())
        facts = [*self._facts, ("Variables", f"{len(problem.template.variables):,}")]
        if self._schedule is None:
            title = f"A stream's update at time {self._records.graph.length - 1:,}"
        else:
            title, facts = type(self._schedule).__name__, facts + [("Sizes", sizes)] * bool(sizes)
        return {"title": title, "facts": facts, "axes": self._axes} | {
            "charts": self.charts,
            "cards": self.cards,
        }

    def _scores(self, scores: Mapping[str, "xr.DataArray"], kinds: Sequence[str]) -> None:
        for kind in (kind for kind in kinds if kind in scores and scores[kind].dims):
            dim = _along([str(dim) for dim in scores[kind].dims])
            rows = scores[kind].transpose(dim, ...).values.reshape(scores[kind].sizes[dim], -1)
            worst = np.nan_to_num(rows, posinf=np.inf).max(1)
            if not worst.any():
                continue
            if dim == TIME:  # the first steps may have nothing to judge
                steps = self._records.graph.length - self._start
                worst = np.pad(worst, (max(steps - len(worst), 0), 0))
            stride = _stride(len(worst))
            peaks = [i + worst[i : i + stride].argmax() for i in range(0, len(worst), stride)]
            how: dict[str, Any] = {"kind": "scores", "level": KINDS[kind][1]}
            if kind == "unsettled":
                how = {"kind": "lines", "log": True, "edge": "largest change"}
            how["note"] = f"the worst of {rows.shape[1]:,}" * (rows.shape[1] > 1)
            self._chart(
                TITLES[kind], dim, len(worst), worst[peaks], finding=kind, peaks=peaks, **how
            )

    def _values(
        self, variable: Variable, word: str, dims: Sequence[str], values: np.ndarray, **about: Any
    ) -> None:
        """Chart a variable's numbers or state codes, which may have gaps."""
        discrete = variable.kind == "discrete"
        for dim, at, where, (rows,) in self._members(variable, dims, values):
            about |= {"variable": variable.name, "at": at}
            rows = np.where(rows < 0, np.nan, rows)[:, None] if discrete else rows
            gaps = np.isnan(rows).sum(0)
            for name, own, count in zip(_components(variable), rows.T, gaps, strict=False):
                title, about["note"] = f"{name}{where}, {word}", f"{count:,} missing" * bool(count)
                if discrete and variable.size <= MOST_SERIES:
                    shares = np.where(np.isnan(rows), np.nan, rows == np.arange(variable.size))
                    self._shares(title, variable, dim, shares, **about)
                else:
                    self._dots(title, dim, own, **about)

    def _explanation(self, best: Explanation) -> None:
        self._facts = [("Log weight", written(np.sum(best.log_weight).item(), 7))]
        for name in (name for name in best if not self._problem.settled(name)):
            variable, array = self._problem.template.variables[name], best[name]
            dims, values = [str(dim) for dim in array.dims if dim != name], array.values
            if not dims:
                parts = parts_of(array.to_dataset(name="most probable"))
                self.cards.append({"title": name, "tables": self._records.tables(parts)})
                continue
            if variable.kind == "discrete":
                codes = {state: k for k, state in enumerate(variable.labels)}
                values = np.vectorize(codes.get)(values)
            self._values(variable, "most probable", dims, values)

    def _belief(self, variable: Variable, belief: Belief) -> None:
        found, dims = belief.marginals(), belief.dims
        if variable.kind == "random":
            found = belief.to_dataset()
        size = sum(part.size for part in found.values())
        if not dims or (TIME not in dims and size <= MOST_TABULATED) or variable.kind == "random":
            parts = {name: x for name, x in parts_of(found).items() if name != "var"}
            self.cards.append({"title": variable.name, "tables": self._records.tables(parts)})
        if variable.kind == "random":
            return
        arrays = [found[name].values for name in ("probs", "mean", "var") if name in found]
        self._label_nodes(variable, dims, arrays)
        for dim, at, where, own in self._members(variable, dims, *arrays) if dims else ():
            about = {"variable": variable.name, "at": at}
            if variable.kind == "discrete":
                self._shares(f"{variable.name}{where}, belief", variable, dim, own[0], **about)
                continue
            for name, mean, variance in zip(
                _components(variable), own[0].T, own[1].T, strict=False
            ):
                sd = np.sqrt(variance)
                mean = np.where(sd < np.inf, mean, np.nan)
                band = _binned(np.fmin, mean - 2 * sd), _binned(np.fmax, mean + 2 * sd)
                columns = np.stack([_averaged(mean), _binned(np.fmax, sd), *band], 1)
                note = "mean \N{PLUS-MINUS SIGN} 2 sd"
                self._chart(
                    f"{name}{where}, belief",
                    dim,
                    len(mean),
                    columns,
                    kind="band",
                    note=note,
                    **about,
                )

    def _label_nodes(self, variable: Variable, dims: Sequence[str], arrays: Sequence[Any]) -> None:
        """Write the belief on each node of the graph that stands for just one."""
        graph = self._records.graph
        for number in graph.members[variable.name]:
            if set(at := graph.variables[number].at) == set(dims):
                own = (array[tuple(at[dim] for dim in dims)] for array in arrays)
                graph.beliefs[number] = _on_node(variable, *own)

    def _plan(self, plan: Any) -> None:
        variables = self._problem.template.variables
        for name, array in summaries.planned_path(plan).items():
            variable = variables.get(name)
            if variable is not None and variable.kind == "discrete" and array.ndim == 2:
                self._shares(f"{name}, path", variable, TIME, array.values, variable=name)
            else:
                self._lines(f"{name}, path", array, TIME, variable=name)
        names = ["gain", "offset", "value"] if hasattr(plan, "law") else []
        names = [] if plan.task.endless else names  # they have no time to run along
        if names and abs(plan.law.step).max(initial=0) < 1e-12 * abs(plan.law.gain).max(initial=0):
            names.remove("offset")  # it is round-off
        for name in names:
            with contextlib.suppress(FactorGraphError):
                where = ", where the real state is zero" * bool(plan.task.stage.n)
                title = f"cost to go{where}" if name == "value" else name
                self._lines(title, getattr(plan, name), TIME, edge="cost to go")
        with contextlib.suppress(FactorGraphError, AttributeError):
            choice = plan.choice
            for name, own in (
                choice.items() if hasattr(choice, "data_vars") else [(choice.name, choice)]
            ):
                first = own.isel({TIME: 0}, drop=True, missing_dims="ignore").to_dataset(
                    name=f"best {name}"
                )
                self.cards.append(
                    {"title": "First decision", "tables": self._records.tables(parts_of(first))}
                )

    def _lines(self, title: str, array: "xr.DataArray", dim: Any, **about: Any) -> None:
        part = parts_of(array.transpose(dim, ...).to_dataset(name=" "))[" "]
        rows, axes = part.values.reshape(len(part.values), -1), part.axes[1:]
        names = cases([axis for axis in axes if tuple(axis.labels) != ("0",)])
        names = names[:MOST_SERIES] if any(names) else []
        note = f"the first {MOST_SERIES} of {rows.shape[1]:,}" * (rows.shape[1] > MOST_SERIES)
        values = _averaged(rows[:, :MOST_SERIES])
        self._chart(title, dim, len(rows), values, kind="lines", names=names, note=note, **about)

    def _shares(self, title: str, of: Variable, dim: str, shares: np.ndarray, **about: Any) -> None:
        if of.size > MOST_SERIES:
            note = f"the number of the most probable of {of.size:,} states"
            return self._dots(title, dim, shares.argmax(1).astype(float), note=note, **about)
        names = [str(state) for state in of.labels]
        return self._chart(
            title, dim, len(shares), _averaged(shares), kind="shares", names=names, **about
        )

    def _dots(self, title: str, dim: str, values: np.ndarray, **about: Any) -> None:
        ends = np.stack([_binned(np.fmin, values), _binned(np.fmax, values)], 1)
        self._chart(title, dim, len(values), ends, kind="readings", **about)

    def _chart(self, title: str, dim: str, size: int, values: np.ndarray, **about: Any) -> None:
        key, stride, start = f"{dim} {size}", _stride(size), self._start * (dim == TIME)
        if key not in self._axes:
            shift = getattr(self._problem, "now", start)
            labels = [
                self._problem.axes.name(dim, shift * (dim == TIME) + i)
                for i in range(0, size, stride)
            ]
            self._axes[key] = {"name": dim, "start": start, "stride": stride} | {
                "labels": [str(each).removesuffix(" 00:00:00") for each in labels],
                "ordered": dim == TIME or dim not in self._problem.axes.sizes,
            }
        self.charts.append(
            {"title": title, "axis": key, "values": values, "names": [], "at": {}} | about
        )

    def _members(
        self, variable: Variable, dims: Sequence[str], *arrays: np.ndarray
    ) -> Iterator[tuple[str, dict[str, int], str, list[np.ndarray]]]:
        """Yield the series of a few members, those with findings first, and note any left out."""
        dim = _along(dims)
        sizes = {d: n for d, n in zip(dims, arrays[0].shape, strict=False) if d != dim}
        noted = [x.position for x in self._findings if x.position.keys() >= sizes.keys()]
        # The members that stray farthest from their own mean come next.
        series = np.moveaxis(arrays[0], dims.index(dim), 0).astype(float)
        series = series.reshape(len(series), math.prod(sizes.values()), -1)
        strays = np.zeros(series.shape[1])
        if series.shape[1] > MOST_MEMBERS:
            gaps = np.nan_to_num(abs(series - _averaged(series, len(series))))
            strays = gaps.max((0, 2))
        farthest = np.argsort(-strays, kind="stable")[:MOST_MEMBERS]
        ranked = [tuple(place[d] for d in sizes) for place in noted]
        ranked += [tuple(map(int, np.unravel_index(k, [*sizes.values()]))) for k in farthest]
        width = 1 if variable.kind == "discrete" else variable.size
        chosen = [*dict.fromkeys(ranked)][: max(1, min(MOST_MEMBERS, MOST_CHARTS // width))]
        count = math.prod(sizes.values())
        if len(chosen) < count or width > MOST_CHARTS:
            shown = len(chosen) * min(width, MOST_CHARTS)
            self.notes.append(
                f"The charts show {shown} of the {count * width:,} series of {variable.name}."
            )
        for index in chosen:
            at = dict(zip(sizes, index, strict=True))
            where = "".join(f", {d} {self._problem.axes.name(d, i)}" for d, i in at.items())
            yield dim, at, where, [x[tuple(at.get(d, slice(None)) for d in dims)] for x in arrays]


def _on_node(variable: Variable, values: np.ndarray, variance: Any = None) -> dict[str, Any] | None:
    """Return a belief in a few letters, and for a few states their shares."""
    if variable.kind == "discrete":
        best, top = str(variable.labels[int(values.argmax())]), values.max()
        chance = ">.99" if 0.99 < top < 1 else f"{top:.2f}"
        shares = np.nan_to_num(values).tolist() if len(values) <= MOST_SERIES else None
        return {"text": f"{best if len(best) < 11 else best[:8] + '..'} {chance}", "shares": shares}
    text = f"{written(values[0], 3)} \N{PLUS-MINUS SIGN} {written(variance[0] ** 0.5, 2)}"
    return {"text": text if variance[0] < np.inf else "flat"} if len(values) == 1 else None


def _components(variable: Variable) -> list[str]:
    if variable.kind == "discrete":
        return [variable.name + " (state number)" * (variable.size > MOST_SERIES)]
    axis = Axis(variable.name, tuple(map(str, variable.labels)))
    return [component(axis, k) for k in range(min(variable.size, MOST_CHARTS))]


def _along(dims: Sequence[str]) -> str:
    return TIME if TIME in dims else dims[-1]


def _stride(size: int) -> int:
    return -(-size // MOST_POINTS)


def _binned(combine: np.ufunc, values: np.ndarray, stride: int | None = None) -> np.ndarray:
    return combine.reduceat(values, np.arange(0, len(values), stride or _stride(len(values))))


def _averaged(values: np.ndarray, stride: int | None = None) -> np.ndarray:
    known = ~np.isnan(values)
    total, count = (_binned(np.add, x, stride) for x in (np.where(known, values, 0), 1.0 * known))
    with np.errstate(invalid="ignore"):
        return total / count
