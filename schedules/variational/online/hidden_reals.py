"""The sends with which each hypothesis filters the hidden reals along its own path."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array
from factorgraph.engine.wiring import Derived, wire
from factorgraph.errors import ScheduleError
from factorgraph.factor import Factor
from factorgraph.families import Arrays
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.messages.discrete import Axes
from factorgraph.messages.gaussian import Gaussian, Moments, stack
from factorgraph.ports import prediction_error
from factorgraph.schedules.variational.expected_factors import expected_factor
from factorgraph.schedules.variational.online import dual_filter
from factorgraph.schedules.variational.online.dual_filter import Filtered
from factorgraph.schedules.variational.online.updates import OnlineInputs
from factorgraph.variables import Ref

#: The source that stands for a slot while its factor is solved for it.
UNKNOWN = "unknown"


class Predicted(NamedTuple):
    """A step before its readings count. The last two are by regression, under its source's name."""

    reals: dict[Slot, Any]
    errors: list[Any]
    volumes: list[Any]
    beliefs: dict[str, Any]
    members: dict[str, Any]


class HiddenReals:
    """The hidden reals of a graph, and each hypothesis's belief about them.

    Parameters
    ----------
    read
        The slots that decisions and questions read after each step's update.
    count, batch
        The number of hypotheses, and the dimensions of independent problems.
    """

    def __init__(
        self, grounding: Grounding, read: Sequence[Slot], count: int, batch: tuple[str, ...]
    ) -> None:
        self._count = count
        instances = [each for each in grounding.instances if each.reals]
        self.names = {each: f"noise {i}" for i, each in enumerate(instances)}
        for each in instances:
            _require_gaussian(each)
            if any(ref.variable.name in grounding.template.periods for ref in each.factor.refs):
                raise ScheduleError(
                    f"Hypotheses do not wrap angles, as {each} needs. Use schedules.Online()."
                )
        slots = (slot for variable in grounding.hidden for slot in grounding.slots(variable))
        self._current = [slot for slot in slots if grounding.is_real(slot)]
        every = [*read, *(slot for each in instances for slot in each.reals)]
        #: The slots that a step hands on, and after them any older ones that are `read`.
        self.carried = [
            slot.older(k)
            for slot in self._current
            for k in range(max(1 if x.lag is None else x.lag for x in every if x.current == slot))
        ] or self._current[:1]
        self._spans = linalg.spans({slot: slot.size for slot in [*self.carried, *read]})
        d = self._size = sum(slot.size for slot in self.carried)
        shapes = {
            name: reader.parameter.shape
            for each, name in self.names.items()
            if (reader := expected_factor(each.factor))
        }
        self._like = like = Filtered.like(count, d, shapes)
        self.edge = Edge("hidden reals", like, batch, view=BY_HYPOTHESIS)

    def weigh(
        self, t: int, active: Sequence[Instance], inputs: OnlineInputs, modes: Axes
    ) -> tuple[Derived, list[Send]]:
        """Return the log density of the readings on every branch, and the sends before it."""
        spread = (slice(None), *[None] * (len(modes) - 1))
        past = Derived(lambda found: tree.apply(lambda x: x[spread], found), self.edge)
        step, sends = self._predict(t, active, inputs, modes, past)
        return Derived(_log_density, step.errors, step.beliefs, step.volumes), sends

    def update(
        self, t: int, active: Sequence[Instance], inputs: OnlineInputs, modes: Axes, parents: Any
    ) -> tuple[Edge, Edge, list[Send]]:
        """Return the edges of the survivors' moments and of what they learn, and the sends."""
        past = Derived(lambda found, at: tree.apply(lambda x: x[at], found), self.edge, parents)
        step, sends = self._predict(t, active, inputs, modes, past)
        moments = Edge("filtered reals", view=BY_HYPOTHESIS)
        lessons = Edge("corrections", view=BY_HYPOTHESIS)
        args = [[step.reals[x] for x in self._spans], step.errors, step.beliefs, step.members]
        sends.append(wire("filter", self._filter, args, (self.edge, moments, lessons)))
        return moments, lessons, sends

    def part(self, slots: Sequence[Slot], moments: Moments) -> Moments:
        """Return the moments of some slots, given those that `update` sends."""
        spans = (self._spans[slot] for slot in slots)
        return moments.part([i for span in spans for i in range(span.start, span.stop)])

    def _predict(
        self, t: int, active: Sequence[Instance], inputs: OnlineInputs, modes: Axes, past: Derived
    ) -> tuple[Predicted, list[Send]]:
        waiting = [each for each in active if each.reals]
        members = {
            self.names[each]: inputs.member(each, modes)
            for each in waiting
            if self.names[each] in self._like.members
        }
        vector = Edge("reals so far", view=GAUSSIANS)
        sends = [wire("recall", Filtered.vector, [past, members], vector, bookkeeping=True)]
        step = Predicted({}, [], [], {}, members)
        for slot in self.carried:
            if t or slot.lag is not None:
                step.reals[slot.older()] = Derived(lambda x, at=self._spans[slot]: x[at], vector)
        while waiting:
            each, new = _next(waiting, step.reals)
            waiting.remove(each)
            unknown = {
                x: Derived(functools.partial(Gaussian.standard, x.size, UNKNOWN)) for x in new
            }
            ports, name = inputs.ports(each, modes, step.reals | unknown), self.names[each]
            if reader := expected_factor(each.factor):
                step.beliefs[name] = ports[reader.port]
            found = Derived(functools.partial(_error, each.factor, name), ports)
            edge = Edge(f"predicted({new[0]})" if new else f"error of {each}", view=GAUSSIANS)
            if new:
                step.reals[new[0]] = edge
                step.volumes.append(Derived(lambda error: _inverse(error)[1], found))
            else:
                step.errors.append(edge)
            rule = _solved if new else lambda error: error
            sends.append(wire("predict", rule, [found], edge, source=each.factor))
        for slot in self._current:
            if slot not in step.reals:
                raise _undefined(slot, t)
        return step, sends

    def _filter(
        self,
        reals: Sequence[Gaussian],
        errors: Sequence[Gaussian],
        beliefs: Mapping[str, Any],
        members: Mapping[str, Array],
    ) -> tuple[Filtered, Moments, Any]:
        d, like = self._size, self._like
        moments, sources, corrections, read = dual_filter.update(stack(reals), errors, beliefs, d)

        def each(x: Array, rank: int) -> Array:
            return np.broadcast_to(x, (self._count, *x.shape[len(x.shape) - rank :]))

        moments = Moments(each(moments.mean, 1), each(moments.cov, 2))
        kept = Filtered(
            moments.mean[:, :d],
            linalg.cholesky(moments.cov[:, :d, :d]),
            {k: np.zeros(x.shape) + sources.get(k, 0.0) for k, x in like.sources.items()},
            {k: np.zeros(x.shape) + members.get(k, -1.0) for k, x in like.members.items()},
        )
        lessons = {k: type(x)(*map(each, x, (2, 2, 0, 2))) for k, x in corrections.items()}
        return kept, moments, {"corrections": lessons, "read": each(read, 0)}


def _require_gaussian(instance: Instance) -> None:
    factor, has = instance.factor, instance.factor.has
    if not (factor.child and has.forward) or has.tilted or has.reweighted or has.corrected:
        raise ScheduleError(
            f"Hypotheses filter hidden reals through factors with Gaussian noise, and {factor} is "
            "not one. For outliers, let a discrete variable select the noise of a Normal."
        )
    if pinned := [slot for slot in instance.reals if slot.pin is not None]:
        raise ScheduleError(
            f"A hypothesis does not keep {pinned[0]}, which {factor} reads. Use a variable "
            "without over='time' for the value that the steps share."
        )


def _next(waiting: Sequence[Instance], known: Mapping[Slot, Any]) -> tuple[Instance, list[Slot]]:
    """Return a factor whose reals are known, but for at most one that its child determines."""
    for each in sorted(waiting, key=lambda each: each.defines is None):
        new, ports = [slot for slot in each.reals if slot not in known], each.factor.ports
        child = ports[each.factor.child or ""]
        own = [each.options[ref] for ref in child.atoms() if isinstance(ref, Ref)]
        mentions = [o.slot for ref in each.factor.refs for o in each.options[ref]]
        alone = len(new) == 1 and mentions.count(new[0]) == 1 and new[0].size == child.size
        if not new or (alone and any([o.slot for o in options] == new for options in own)):
            return each, new
    raise _undefined(next(slot for slot in waiting[0].reals if slot not in known), None)


def _undefined(slot: Slot, t: int | None) -> ScheduleError:
    return ScheduleError(
        f"Hypotheses predict each hidden real from one factor, but none gives the whole of {slot}"
        f"{'' if t is None else f' at step {t}'}. Give it a prior for its first steps, or data."
    )


def _error(factor: Factor, name: str, ports: Mapping[str, Any]) -> Gaussian:
    """Return a factor's prediction less its child, with the factor's noise under `name`."""
    reader = expected_factor(factor)
    if reader is None:
        return prediction_error(factor, ports).named(name)
    belief, others = reader.split(ports)
    out = others.pop("out")
    regressors, offset = reader.original.rules.design(**others)
    return dual_filter.response(name, belief, regressors) + offset - out


def _inverse(error: Gaussian) -> tuple[Array, Array]:
    """Return the inverse of an error's slopes by the unknown slot, and their log determinant."""
    slopes = error.roots[UNKNOWN]
    whitener, volume = linalg.whitener(slopes.mT @ slopes)
    return whitener.mT @ whitener @ slopes.mT, volume


def _solved(error: Gaussian) -> Gaussian:
    """Return the value of the unknown slot that makes an error zero."""
    rest = Gaussian.of(error.mean, {s: x for s, x in error.roots.items() if s != UNKNOWN})
    return rest.times(-_inverse(error)[0].mT)


def _log_density(errors: Sequence[Gaussian], beliefs: Any, volumes: Sequence[Array]) -> Array:
    return dual_filter.log_predictive(errors, beliefs) - sum(volumes, np.zeros(()))


def _numbered(message: Any) -> dict[str, Any]:
    """Name each array by its path, and its axes after the first by their place."""
    found = {" ".join(map(str, path)): np.asarray(x) for path, x in tree.named(message)}
    return {
        name: (("hypothesis", *(f"{name} {i}" for i in range(1, x.ndim))), x)
        for name, x in found.items()
    }


def _mean(message: Gaussian) -> dict[str, Any]:
    mean = np.asarray(message.mean)
    return {"mean": ((*(f"branch {i}" for i in range(mean.ndim - 1)), "component"), mean)}


BY_HYPOTHESIS, GAUSSIANS = Arrays(_numbered), Arrays(_mean)
