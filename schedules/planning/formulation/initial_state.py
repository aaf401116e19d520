"""Reading where a plan starts: a posterior, a stream's beliefs, one belief or plain values."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.errors import DataError, UnknownNameError
from factorgraph.indexes.axes import untimed
from factorgraph.indexes.matching import Labelled, MismatchError
from factorgraph.layout.sliced.grounding import Slot
from factorgraph.layout.sliced.messages import averaged, shape
from factorgraph.messages.discrete import Axes, Weights, align
from factorgraph.messages.gaussian import Moments
from factorgraph.results.beliefs import Belief, GaussianBelief
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.planning.bellman.rules import Situation
from factorgraph.schedules.planning.formulation.stage import Stage
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, written


class StartBelief(NamedTuple):
    """A belief about a stage's state. `history` tells whether it covers all the lagged slots."""

    belief: Situation
    history: bool


class PartialBelief(NamedTuple):
    """A belief about some slots, independent of the others. Its moments are given its modes."""

    modes: Axes = ()
    probs: Any = 1.0
    reals: Axes = ()
    mean: Any = None
    cov: Any = None


def read(stage: Stage, given: Any, problem: Problem) -> StartBelief:
    """Return the start that `given` describes, in the order of a problem's labels."""
    try:
        return assemble(stage, described(stage, given, problem))
    except MismatchError as error:
        raise DataError(f"The entries of start= {error}") from None


def described(stage: Stage, given: Any, problem: Problem) -> list[PartialBelief]:
    """Return what `given` says of a stage's state, which may be only a part."""
    slots, template = (*stage.modes, *stage.reals), problem.template
    if isinstance(given, Posterior):
        _require_same_members(given.problem.axes, problem)
        partials, theirs = from_posterior(given, slots), given.problem.template.variables
        return [_matched(x, {s: theirs[s.name].labels for s in slots}, template) for x in partials]
    if isinstance(given, Belief):
        return _from_belief(given, slots, template)
    if not isinstance(given, Mapping):
        names = list(dict.fromkeys(slot.name for slot in slots if not slot.lag))
        if len(names) != 1:
            raise DataError(f"The state is {list(slots)}, so give start= as a dict by name.")
        given = {names[0]: given}
    partials, values = [], {str(key): value for key, value in given.items()}
    for key in values:
        template.variable(re.sub(r"\.(prev|lag\(\d+\))$", "", key))
    for slot in slots:
        if (key := written(slot.name, (), slot.lag or 0, None)) not in values:
            continue
        if isinstance(value := values[key], Belief):
            _require_same_members(value.axes, problem)
            partial = _one(value, slot, -1, True)
            axis = value.components if isinstance(value, GaussianBelief) else value.states[0]
            partials.append(_matched(partial, {slot: axis.labels}, template))
            continue
        plates = untimed(template.variables[slot.name].over)
        roles = [*map(problem.axes.along, plates), template.along(slot.name)]
        found = Labelled.of(value, roles)
        rank = found.array.ndim if plates else 1
        partials.append(from_value(stage, slot, found.arranged(roles[:rank]).array))
    return partials


def _matched(
    partial: PartialBelief, labels: Mapping[Slot, Sequence[Any]], template: Template
) -> PartialBelief:
    """Return a belief whose slots have some `labels`, in the order of a template's."""
    orders = {x: template.along(x.name).order(labels[x]) for x in (*partial.modes, *partial.reals)}
    modes = np.ix_(*(orders[slot] for slot in partial.modes))
    probs = np.asarray(partial.probs)[modes]
    if not partial.reals:
        return partial._replace(probs=probs)
    order = np.concatenate([_places(partial.reals, (x,))[orders[x]] for x in partial.reals])
    cov = None if partial.cov is None else partial.cov[modes][..., order[:, None], order]
    return partial._replace(probs=probs, mean=partial.mean[modes][..., order], cov=cov)


def _require_same_members(axes: Any, problem: Problem) -> None:
    for dim, labels in problem.axes.coords.items():
        if dim != TIME and dim in axes.coords and not labels.equals(axes.coords[dim]):
            raise DataError(
                f"start= and the plan list the members of {dim!r} differently. Give the data of "
                "both in one order."
            )


def assemble(stage: Stage, partials: Sequence[PartialBelief]) -> StartBelief:
    """Return the product of some beliefs. A lagged slot that only costs read may be left out."""
    modes, lead = stage.modes, shape(stage.modes)
    covered = {slot for partial in partials for slot in (*partial.modes, *partial.reals)}
    lacking = [slot for slot in (*modes, *stage.reals) if slot not in covered]
    if needed := [slot for slot in lacking if slot in stage.essential]:
        raise DataError(
            f"The plan depends on {needed[0]}, which start= does not give. Pass a dict with "
            f"{[str(slot) for slot in stage.essential]}, or a posterior that covers them."
        )
    probs = np.full(lead, 1 / math.prod(slot.size for slot in lacking if slot in modes))
    mean, cov = np.zeros((*lead, stage.n)), np.zeros((*lead, stage.n, stage.n))
    for partial in partials:
        if partial.modes:
            probs = probs * align(partial.probs, partial.modes, modes)
        if partial.reals:
            places = _places(stage.reals, partial.reals)
            mean[..., places] = align(partial.mean, partial.modes, modes)
            if partial.cov is not None:
                cov[..., places[:, None], places] = align(partial.cov, partial.modes, modes)
    return StartBelief(Situation(probs, mean, cov), not lacking)


def from_posterior(
    posterior: Posterior, slots: Sequence[Slot], step: int = -1, spread: bool = True
) -> list[PartialBelief]:
    """Return what a posterior knows of some slots; without `spread`, less the covariances."""
    template, partials, hidden = posterior.problem.template, [], []
    online = hasattr(posterior, "time")
    latest = posterior.time if online else step % posterior.problem.axes.sizes.get(TIME, 1)  # type: ignore[attr-defined]
    for slot in slots:
        variable, lag = template.variable(slot.name), slot.lag or 0
        if lag > latest:
            continue
        if variable.kind != "input":
            hidden.append(slot)
        elif online:
            ref = variable.lag(lag) if lag else variable
            partials.append(_one(posterior[ref], slot, -1, False))
        elif slot.name in posterior:
            partials.append(_one(posterior[slot.name], slot, step - lag, False))
    apart = all(not slot.lag and template.variables[slot.name].kind == "real" for slot in hidden)
    if (apart and not spread) or (len(hidden) == 1 and not hidden[0].lag):
        return partials + [_one(posterior[slot.name], slot, step, spread) for slot in hidden]
    if hidden:
        refs = [_ref(template.variables[slot.name], slot) for slot in hidden]
        reals = tuple(s for s in hidden if template.variables[s.name].kind != "discrete")
        modes = tuple(slot for slot in hidden if slot not in reals)
        partials.append(_about(posterior.joint(*refs), modes, reals, (), step, spread))
    return partials


def from_value(stage: Stage, slot: Slot, value: Any) -> PartialBelief:
    """Return a belief about one slot, from components, a state's name or probabilities."""
    variable, real = stage.grounding.template.variables[slot.name], stage.grounding.is_real(slot)
    plates = tuple(stage.grounding.sizes[dim] for dim in variable.over if dim != TIME)
    if not real and np.ndim(value) == len(plates):
        name = np.asarray(value, object)[slot.member]
        if name not in variable.labels:
            raise UnknownNameError("state", name, variable.labels, f" of {slot.name!r}")
        return PartialBelief((slot,), np.eye(slot.size)[variable.labels.index(name)])
    try:
        array = np.array(value, float).reshape(*plates, slot.size)[slot.member]
    except (TypeError, ValueError):
        array = np.full(1, np.nan)
    valid = np.isfinite(array).all() if real else (array >= 0).all() and abs(array.sum() - 1) < 1e-6
    if not valid:
        kind = "finite numbers" if real else "probabilities, or the name of a state"
        raise DataError(f"{slot} takes {slot.size} {kind}, not {np.asarray(value).tolist()!r}.")
    return PartialBelief(reals=(slot,), mean=array) if real else PartialBelief((slot,), array)


def _one(belief: Belief, slot: Slot, step: int, spread: bool) -> PartialBelief:
    real = isinstance(belief, GaussianBelief)
    return _about(belief, (slot,) * (not real), (slot,) * real, slot.member, step, spread)


def _about(
    belief: Any, modes: Axes, reals: Axes, member: tuple[int, ...], step: int, spread: bool
) -> PartialBelief:
    if TIME in belief.dims:  # cut first, since other steps may be improper
        belief = belief.part(TIME, slice(step, step + 1 or None))
    values, plates = belief.values, iter(member)
    wanted = (*shape(modes), *[sum(shape(reals))] * bool(reals))
    if len(set(belief.dims) - {TIME}) != len(member) or values.shape[len(belief.dims) :] != wanted:
        raise DataError(
            f"A plan starts from one belief about {[*modes, *reals]}, of shape {wanted}; this one "
            f"is over {belief.dims}, with shape {values.shape}."
        )
    at = tuple(0 if dim == TIME else next(plates) for dim in belief.dims)
    if not reals:
        return PartialBelief(modes, values[at])
    probs = belief.probs.values[at] if modes else 1.0
    return PartialBelief(modes, probs, reals, values[at], belief.cov.values[at] if spread else None)


def _from_belief(belief: Belief, slots: Sequence[Slot], template: Template) -> list[PartialBelief]:
    """Match a lone belief's axes to slots by name, and sum out what is no part of the state."""
    named, parts = {str(slot): slot for slot in slots}, dict[str, list[Any]]()
    if isinstance(belief, GaussianBelief):
        name, labels = belief.components
        for label in labels:
            own, bracket, text = str(label).partition("[")
            if name == "joint" and bracket:  # a joint belief spells its labels out
                known = template.variables[named[own].name].labels if own in named else ()
                plain = int(text[:-1]) if text[:-1].isdigit() else text[:-1]
                label = next((x for x in known if f"{x}]" == text), plain)
            parts.setdefault(own if name == "joint" and bracket else name, []).append(label)
    modes = tuple(named.get(name, Slot(name, len(labels))) for name, labels in belief.states)
    reals = tuple(named.get(name, Slot(name, len(x))) for name, x in parts.items())
    partial = _about(belief, modes, reals, (), -1, True)
    weights = Weights(modes, partial.probs) if modes else None
    kept, wanted = (tuple(x for x in group if x in slots) for group in (modes, reals))
    probs = weights.marginal(kept).values if weights else 1.0
    listed = [*(x for _, x in belief.states), *parts.values()]
    every = dict(zip((*modes, *reals), listed, strict=True))
    if not wanted:
        return [_matched(PartialBelief(kept, probs), every, template)]
    moments = Moments(partial.mean, partial.cov).part(_places(reals, wanted).tolist())
    partial = PartialBelief(kept, probs, wanted, *averaged(moments, modes, weights, kept)[:2])
    return [_matched(partial, every, template)]


def _ref(variable: Ref, slot: Slot) -> Ref:
    ref = variable.at(*slot.member) if slot.member else variable
    return ref.lag(slot.lag) if slot.lag else ref


@functools.lru_cache(256)
def _places(whole: Axes, chosen: Axes) -> np.ndarray:
    ends = dict(zip(whole, np.cumsum(shape(whole)), strict=True))
    return np.concatenate([np.arange(ends[slot] - slot.size, ends[slot]) for slot in chosen])
