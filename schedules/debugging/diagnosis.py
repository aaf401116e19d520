"""The places in a run that most deserve a look, ranked."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.engine.program import Repeat, Send
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import DataError
from factorgraph.factor import Factor
from factorgraph.families import Family, family_of, listed
from factorgraph.labels import labelled
from factorgraph.options import require_count
from factorgraph.schedules.base import Schedule
from factorgraph.schedules.debugging import leave_one_out, recomputed
from factorgraph.schedules.debugging.conditions import (
    EVIDENCE,
    CostlyCollapse,
    Improbable,
    Improper,
    surprise_for,
)
from factorgraph.schedules.debugging.scoring import Score, SendScores, scored
from factorgraph.schedules.debugging.steps import Step
from factorgraph.stepping.cursor import Cursor, by_edge
from factorgraph.stepping.sites import Address, Site, stem
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr

#: For each kind of finding, what it is called and the score above which it is one.
KINDS = {
    "flat": ("flat directions", 0.0),
    "unsettled": ("unsettled edges", 1e-9),
    "surprising": ("surprising readings", 3.0),
    "collapse": ("costly collapses", 0.01),
}


@dataclass(frozen=True)
class Finding:
    """One place to look; `Run.goto` goes there.

    Attributes
    ----------
    kind, score
        ``"surprising"``, in standard deviations; ``"collapse"``, in nats; ``"unsettled"``, by the
        change that the last iteration still proposed; or ``"flat"``, with a score of one.
    text
        What is wrong, in a sentence.
    step
        The message, whose `title`, `position` and `address` these are too.
    """

    kind: str
    score: float
    text: str
    step: Step

    title = property(lambda self: self.step.title)
    position = property(lambda self: self.step.position)
    address = property(lambda self: self.step.sent.address)

    def __repr__(self) -> str:
        return f"{self.text}\n    at {self.title}"


@dataclass(frozen=True)
class Diagnosis(Sequence[Finding]):
    """What `Run.diagnose` found. It is the sequence of its `findings`.

    Attributes
    ----------
    findings
        Flat beliefs and unsettled edges first, since they spoil the answer. Then readings and
        collapses, by the nats that each lost.
    scores
        For each kind that the schedule can judge, the largest score at each step and member. Those
        of unsettled edges run along the iterations.
    """

    findings: tuple[Finding, ...]
    scores: "dict[str, xr.DataArray]"

    surprising = property(lambda self: self._of("surprising"))
    collapses = property(lambda self: self._of("collapse"))
    flat = property(lambda self: self._of("flat"))
    unsettled = property(lambda self: self._of("unsettled"))

    def __getitem__(self, index: Any) -> Any:
        return self.findings[index]

    def __len__(self) -> int:
        return len(self.findings)

    def __repr__(self) -> str:
        lines = [f"{k}. {finding!r}" for k, finding in enumerate(self.findings)]
        if clear := [KINDS[kind][0] for kind in self.scores if not self._of(kind)]:
            lines.append(f"No {' or '.join(clear)}.")
        if "surprising" not in self.scores:
            lines.append("No reading was judged: this run does not predict them.")
        return "\n".join(lines)

    def _of(self, kind: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == kind]


class _Place(NamedTuple):
    kind: str
    score: float
    address: Address


def diagnose(cursor: Cursor, most: int, schedule: Schedule | None = None) -> Diagnosis:
    """Return the `most` worst places of each kind; see `Run.diagnose`."""
    require_count(most, "most", error=DataError)
    every, workspace = scored(cursor, _wanted(cursor))
    places, overview = list[_Place](), {}
    for kind in KINDS:
        if own := [each for each in every if each.name == kind]:
            found = [x for each in own for x in _worst(each, cursor, workspace, most)]
            places += sorted(found, key=lambda x: (-x.score, x.address))[:most]
            overview[kind] = _overview(own, cursor)
    twin, steps = cursor.restarted() if places else cursor, {}
    for address in sorted({place.address for place in places}):
        twin.advance(address)
        steps[address] = Step(twin.latest(), twin)  # type: ignore[arg-type]
    findings = [
        Finding(kind, score, _TEXTS[kind](steps[address], score), steps[address])
        for kind, score, address in places
    ]
    if (
        "surprising" not in overview
        and schedule
        and (judged := leave_one_out.judged(cursor, schedule))
    ):
        overview["surprising"] = _spread(judged, cursor)
        worst = sorted(
            (x for x in judged if x.score > KINDS["surprising"][1]), key=lambda x: -x.score
        )
        for reading, step in zip(worst, leave_one_out.steps(cursor, worst[:most]), strict=False):
            findings.append(Finding("surprising", reading.score, _left_out(reading, cursor), step))
    return Diagnosis(tuple(sorted(findings, key=_rank)), overview)


def _wanted(cursor: Cursor) -> dict[Site, dict[str, Score]]:
    """Return the scores that each send's messages can have."""
    sites, surprise, found = cursor.sites, surprise_for(cursor.problem), {}
    repeats = recomputed.repeating(sites)
    for site in sites.all:
        if site in repeats or site.send.add or not all(sites.spans[x] for x in site.loops):
            continue
        edges, own = [access.edge for access in site.send.writes], dict[str, Score]()
        kinds = [type(family_of(edge)) for edge in edges]
        if stem(site.edge.name) in ("belief", "beliefs"):
            own["flat"] = Improper.score
        iterations = sum(isinstance(loop, Repeat) for loop in site.loops)
        if iterations == 1 and any(kind.change is not Family.change for kind in kinds):
            own["unsettled"] = _change
        evidence = surprise is Improbable and any(edge.name == EVIDENCE for edge in edges)
        predicts = not isinstance(source := site.send.source, Factor) or source.has.forward
        if evidence or (predicts and any(kind.surprise is not Family.surprise for kind in kinds)):
            own["surprising"] = surprise.score
        if any(kind.loss is not Family.loss for kind in kinds):
            own["collapse"] = CostlyCollapse.score
        if own:
            found[site] = own
    return found


def _change(send: Send, inputs: Tree, result: Tree) -> Array:
    return sum(family_of(to.edge).change(x) for to, x in by_edge(send.output, result))


def _worst(scores: SendScores, cursor: Cursor, workspace: Workspace, most: int) -> Iterator[_Place]:
    site, kind, values = scores.site, scores.name, scores.values
    rounds = [loop for loop in site.loops if isinstance(loop, Repeat)]
    if kind == "unsettled" and (until := rounds[0].until) is not None and not until.local:
        # The edge's dimensions are those of the loops around the iteration, which come first.
        settled = workspace[until].reshape(
            workspace[until].shape + (1,) * (values.ndim - len(until.dims))
        )
        values = np.where(settled, 0.0, values)
    high = np.flatnonzero(values > KINDS[kind][1])
    for flat in high[np.argsort(-values.ravel()[high], stable=True)[:most]]:
        at = np.unravel_index(flat, values.shape)
        position = {x.dim: cursor.sites.spans[x][i] for x, i in zip(scores.loops, at, strict=True)}
        position |= zip((loop.dim for loop in rounds), scores.turns[at].tolist(), strict=True)
        yield _Place(kind, float(values[at]), site.address(position))


def _rank(place: Finding) -> tuple[int, float]:
    nats = place.score**2 / 2 if place.kind == "surprising" else place.score
    return min(list(KINDS).index(place.kind), 2), -nats


def _overview(every: Sequence[SendScores], cursor: Cursor) -> "xr.DataArray":
    import xarray as xr

    kind, problem, spans = every[0].name, cursor.problem, cursor.sites.spans
    if kind == "unsettled":
        dim = next(loop.dim for loop in every[0].site.loops if isinstance(loop, Repeat))
        history = np.max([each.history for each in every], 0)
        history = history[history >= 0]
        return xr.DataArray(history, {dim: np.arange(len(history))}, name=kind)
    ends: dict[str, list[int]] = {}
    for loop in (x for each in every for x in each.loops if x.dim in (TIME, *problem.axes.sizes)):
        ends.setdefault(loop.dim, []).extend([spans[loop].start, spans[loop].stop])
    along = {dim: range(min(own), max(own)) for dim, own in ends.items()}
    whole = np.zeros([len(span) for span in along.values()])
    for each in every:
        own = xr.Variable([loop.dim for loop in each.loops], each.values)
        own = own.max([dim for dim in own.dims if dim not in along]).set_dims(list(along))
        starts = {x.dim: spans[x].start - along[x.dim].start for x in each.loops if x.dim in along}
        window = tuple(
            slice(starts[dim], starts[dim] + own.sizes[dim]) if dim in starts else slice(None)
            for dim in along
        )
        whole[window] = np.maximum(whole[window], own.values)
    coords = {}
    for dim, span in along.items():
        known = span.stop <= len(problem.axes.coords.get(dim, ()))
        labels: Any = problem.axes.coords[dim][span.start : span.stop] if known else span
        coords[dim] = (dim, labels.to_flat_index().rename(dim) if known else np.array(span))
    return xr.DataArray(whole, coords, list(along), kind)


def _spread(judged: Sequence[leave_one_out.JudgedReading], cursor: Cursor) -> "xr.DataArray":
    axes = cursor.problem.axes
    dims = list(dict.fromkeys(dim for reading in judged for dim in reading.place))
    whole = np.zeros([axes.sizes[dim] for dim in dims])
    for _, place, score in judged:
        at = tuple(place.get(dim, slice(None)) for dim in dims)
        whole[at] = np.maximum(whole[at], score)
    return labelled(whole, dims, axes, name="surprising")


def _left_out(reading: leave_one_out.JudgedReading, cursor: Cursor) -> str:
    problem, (name, place, score) = cursor.problem, reading
    variable, where = problem.template.variables[name], ""
    if variable.kind == "discrete":
        name += f" = {variable.labels[problem.values[name][tuple(place.values())]]}"
    if place:
        where = f"At {', '.join(problem.axes.label(*each) for each in place.items())}, "
    return f"{where}{name} is {_how_far(score, variable.kind == 'discrete')}, given the other data."


def _how_far(score: float, discrete: bool) -> str:
    if np.isinf(score):
        return "impossible"
    if discrete:
        return f"improbable, at {np.exp(-(score**2) / 2):.2g}"
    return f"{score:.3g} standard deviations from its prediction"


def _surprising(step: Step, score: float) -> str:
    message, source = step.message, step.sent.site.send.source
    reading, discrete = "a reading", "probs" in message and not (source or "mean" in message)
    if "innovation" in message and "reading" in message["innovation"].dims:
        misses = abs(message["innovation"]).values
        misses = misses.reshape(-1, misses.shape[-1])
        name = message["reading"].values[misses[misses.max(1).argmin()].argmax()]
        reading = name if isinstance(name, str) else reading
        if f"{reading.removesuffix('[0]')}[1]" not in message["reading"].values.tolist():
            reading = reading.removesuffix("[0]")  # an only component, which would read as a time
    elif stem(step.edge) == "belief":
        reading = step.receiver
    elif isinstance(source, Factor) and source.defines:
        reading = str(source.defines)
    where = f"At {step.where}, " if step.where else ""
    return f"{where}{reading} is {_how_far(score, discrete or stem(step.edge) == 'forward')}."


def _collapse(step: Step, score: float) -> str:
    return f"{f'At {step.where}, a' if step.where else 'A'} collapse loses {score:.3g} nats."


def _unsettled(step: Step, score: float) -> str:
    changes = step.outputs["change"]
    if "edge" not in changes.dims:
        return f"A message from {step.sender} still moves by {score:.3g}."
    worst = changes.isel(edge=int(changes["change"].argmax("edge")))
    ends = f"from {worst['factor'].item()} to {worst['variable'].item()}"
    return f"The message {ends} still moves by {score:.3g}."


def _flat(step: Step, score: float) -> str:
    message, where = step.message, f" at {step.where}" if step.where else ""
    if "free" in message:
        free = message["free"]
        loose = np.diagonal(free.values, 0, -2, -1).reshape(-1, free.shape[-1]).any(0)
        along = listed(map(str, free[free.dims[-2]].values[loose]))
        return f"Nothing pins down {step.receiver}{where}, in a direction that involves {along}."
    if "precision" in message:
        return f"Nothing pins down {step.receiver}{where}, in some direction."
    return f"No state of {step.receiver}{where} is possible."


_TEXTS: dict[str, Callable[[Step, float], str]] = {
    "flat": _flat,
    "unsettled": _unsettled,
    "surprising": _surprising,
    "collapse": _collapse,
}
