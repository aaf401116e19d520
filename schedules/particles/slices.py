"""The sends that carry particles through one step: which slots are drawn, and in what order."""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Spec, Tree
from factorgraph.engine.wiring import Derived, Sender, wire
from factorgraph.errors import ScheduleError
from factorgraph.expressions import Affine
from factorgraph.families import Arrays
from factorgraph.families.gaussian import PredictionFamily
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.layout.sliced.slices import Frontier, Slice, Slicer
from factorgraph.layout.walk import parents_first
from factorgraph.messages.discrete import Axes, agrees, align
from factorgraph.messages.gaussian import Gaussian, gaussian, stack
from factorgraph.ports import log_weights
from factorgraph.results.beliefs import Axis
from factorgraph.schedules.chain.sends.rules import PAST
from factorgraph.schedules.chain.sends.work import part
from factorgraph.schedules.particles import random, rules

#: The most joint states of new modes that each particle tries in turn. Further modes are drawn.
ENUMERATED = 32


class Phases(Slicer):
    """Cuts a series into phases. A particle holds every slot, so nothing is grouped or merged."""

    def _slice(self, t: int, before: Frontier) -> Slice:
        return self._ungrouped(t, before)


class ParticleInputs(PortInputs):
    """Port inputs in which a discrete slot has the state that each particle gives it."""

    def __init__(self, grounding: Grounding) -> None:
        super().__init__(grounding)
        self.codes: dict[Slot, Any] = {}
        #: The edges that hold the state of random generators, with a name for each row of them.
        self.generators: dict[Edge, list[str]] = {}

    def states(self, slot: Slot, modes: Axes) -> Any:
        """Return a discrete slot's states as integers."""
        return self.codes[slot] if slot in self.codes else super().states(slot, modes)


class ParticleWork(Sender):
    """Builds one step's sends, as far as the particles' weights.

    Parameters
    ----------
    particles
        The axis of the particles.
    arriving
        The `rules.Cloud` of the step before.

    Attributes
    ----------
    choices
        All that chance decides in the step and that anything else reads, each with its form for
        one particle: the new modes, and the draws.
    log_weights
        The log densities of the step's readings, and in a `Replay` of its choices.
    """

    #: What sets its generators apart from those of other passes over the same step.
    tag = ""

    def __init__(
        self, port_inputs: ParticleInputs, phase: Slice, particles: Slot, arriving: Any
    ) -> None:
        self.port_inputs, self.phase, self.grounding = port_inputs, phase, port_inputs.grounding
        super().__init__()
        self.labels = SlotNaming(port_inputs.grounding.template)
        self.vectors: dict[Any, Any] = {}
        self.codes = port_inputs.codes = {}
        self.log_weights: list[Any] = []
        self._purposes = Counter[str]()
        self.choices: list[tuple[Any, Spec]] = []
        modes = self._enumerated()
        self.axes = self._axes(modes, particles)
        self._receive(arriving)
        for slot in modes:
            self._enumerate(slot)
        # Linear factors go first, to inform the draws.
        listed = sorted(phase.tables, key=lambda x: bool(x.reals) and not x.factor.linear)
        factors = {x: (x.defines, set(x.hidden) - {x.defines}) for x in listed}
        unknown = [slot for slot in phase.fresh if slot not in modes]
        for each, child in parents_first(factors, unknown, "listed"):
            if each is not None:
                self._apply(each, child)
            elif child is not None:
                self._take_as_given(child)

    def weigh(self) -> Edge:
        """Add the send that gives the particles' `rules.Weighed`."""
        rule = functools.partial(rules.weigh, self.axes)
        return self.send("weights", "weigh", rule, [self.log_weights], Arrays(self._weighed_parts))

    def random(self, rule: Callable[..., Tree], purposes: Iterable[str], *shape: int) -> Edge:
        """Add a send that draws numbers from generators of its own, a row for each purpose."""
        state = Edge("generators", Spec((2, *shape)), self.grounding.batch)
        own = [Axis(f"draw_{i}", range(n)) for i, n in enumerate(shape)]
        edge = Edge("noise", view=Arrays(lambda x: {"value": self.labels.array(x, (), *own)}))
        self.port_inputs.generators[state] = rows = []
        for purpose in purposes:
            self._purposes[purpose] += 1  # two factors may print alike
            rows.append(f"{self.tag}{self.phase.steps.start} {purpose} {self._purposes[purpose]}")
        self.sends.append(
            wire("draw random numbers", rule, [state], (edge, state), bookkeeping=True)
        )
        return edge

    def gathered(self, discretes: Axes, reals: Axes) -> list[Any]:
        """Return some slots' codes and their vector. A lag from before the start is a constant."""
        parts = [self.vectors.get(x) or Derived(Gaussian.of, np.zeros(x.size)) for x in reals]
        return [[self.codes.get(x, np.zeros((), int)) for x in discretes], Derived(stack, parts)]

    def _axes(self, modes: list[Slot], particles: Slot) -> tuple[Slot, ...]:
        return (*modes, particles)

    def _enumerated(self) -> list[Slot]:
        found: list[Slot] = []
        for slot in self.phase.fresh:
            fits = math.prod(x.size for x in found) * slot.size <= ENUMERATED
            drawable = any(x.defines == slot and x.factor.has.draw for x in self.phase.tables)
            if not self.grounding.is_real(slot) and (fits or not drawable):
                found.append(slot)
        return found

    def _receive(self, cloud: Any) -> None:
        before, lead = self.phase.before, (None,) * (len(self.axes) - 1)
        for i, slot in enumerate(before.discretes):
            self.codes[slot] = Derived(lambda cloud, i=i: cloud.codes[i][lead], cloud)
        whole = Derived(lambda c: Gaussian.of(c.mean[lead], {PAST: c.root[lead]}), cloud)
        for slot, span in before.spans.items():
            self.vectors[slot] = Derived(operator.itemgetter(span), whole)

    def _arrive(self, slot: Slot, value: Any) -> None:
        home = self.vectors if self.grounding.is_real(slot) else self.codes
        home |= dict.fromkeys([slot, *(x for x in self.phase.aliases if x.current == slot)], value)

    def _data(self, slot: Slot) -> Any:
        return self.port_inputs.data(slot) if slot.name in self.grounding.observed else None

    def _enumerate(self, slot: Slot) -> None:
        states = align(np.arange(slot.size), (slot,), self.axes)
        self._arrive(slot, states)
        self.choices.append((states, Spec((), int)))
        if data := self._data(slot):
            self.log_weights.append(Derived(agrees, states, data))

    def _apply(self, each: Instance, child: Slot | None) -> None:
        """Give a factor's `child` a value, or with None weigh the particles by the factor."""
        factor = each.factor
        # A user's density weighs particles as it is, and a draw that they wrote moves them.
        own_draw = factor.has.draw and "draw" not in factor.has.derived
        as_it_is = factor.skips_gaps and (not child or own_draw)
        gaussian_child = factor.has.forward and bool(each.reals) and not as_it_is
        ports = self.port_inputs.ports(
            each, self.axes, self.vectors, factor.child if child else None
        )
        if not (factor.linear and gaussian_child):
            ports |= self._sampled(each, ports, factor.child if gaussian_child else None)
        if gaussian_child:
            return self._predict(each, child, ports)
        density = factor.rule("log_density", needed="to weigh particles")[1]
        if child:
            return self._propose(each, child, density, ports)
        weigh = functools.partial(log_weights, factor, rivals=len(self.axes))
        self._move(each, "weigh by the density", lambda x: rules.Moved({}, weigh(x)), [ports])

    def _take_as_given(self, slot: Slot) -> None:
        if not self.grounding.is_real(slot) or not (data := self._data(slot)):
            raise ScheduleError(
                f"Particles are drawn parents first, and nothing says how {slot} comes about at "
                f"step {self.phase.steps.start}. Give it a prior, as the child of a factor."
            )
        read = np.flatnonzero(~self.grounding.unread(slot, self.phase.steps))
        if read.size:  # a gap there must not pass
            self.log_weights.append(Derived(lambda x: 0.0 * x[read].sum(), data))
        self._arrive(slot, Derived(Gaussian.of, data))

    def _sampled(self, each: Instance, ports: dict[str, Any], spared: str | None) -> dict[str, Any]:
        """Draw the ports that depend on hidden reals, and return their values."""
        own = each.factor.ports
        names = [
            name
            for name in ports
            if name != spared and isinstance(own[name], Affine) and _hidden(each, own[name])
        ]
        if not names:
            return {}
        edge = self._draw(each, {name: ports[name] for name in names})
        found = {name: Derived(lambda x, i=i: x.value[i], edge) for i, name in enumerate(names)}
        self.choices += [(found[name], Spec((own[name].size,))) for name in names]
        return found

    def _draw(self, each: Instance, ports: dict[str, Any]) -> Edge:
        own, names = each.factor.ports, list(ports)
        rows = [f"{each} {name}" for name in names for _ in range(own[name].size)]
        noise = self.random(random.normal, rows, len(rows), self.axes[-1].size)
        args = [[ports[name] for name in names], Derived(np.transpose, noise), dict(self.vectors)]
        return self._move(each, f"draw {', '.join(str(own[x]) for x in names)}", rules.sample, args)

    def _predict(self, each: Instance, child: Slot | None, ports: dict[str, Any]) -> None:
        factor, port = each.factor, each.factor.child or ""
        out = self._data(child) if child else ports.pop(port)
        kind, forward = factor.predictor(given=out is not None)
        if kind == "forward_given":
            ports[port] = Derived(lambda value: gaussian(value).mean, out)
        view = PredictionFamily(self.labels, self.axes, port)
        name = f"{each} -> {child or factor.ports[port]}"
        vector = self.send(
            name, "predict", lambda x: forward(**x).named(each), [ports], view, factor
        )
        if child:
            self._arrive(child, vector)
        if out is not None:
            args = [
                Derived(operator.sub, vector, out),
                child and self.port_inputs.seen(child),
                dict(self.vectors),
            ]
            self._move(each, "condition on the reading", rules.read, args)

    def _propose(self, each: Instance, child: Slot, density: Any, ports: dict[str, Any]) -> None:
        real, data, factor = self.grounding.is_real(child), self._data(child), each.factor
        leaf = self._is_leaf(child)
        if not ((leaf and data) or factor.has.draw):
            raise factor.lacks("draw", needed="to draw its child")
        draw = factor.rules.draw if factor.has.draw else None
        rows = [str(child)] * (child.size if real else 1)
        noise = self.random(random.normal, rows, *[child.size] * real, self.axes[-1].size)
        rule = functools.partial(rules.propose, draw, density, factor)
        edge = self._move(
            each, f"draw {child}", rule, [Derived(np.transpose, noise), data, ports], bool(data)
        )
        value = part(edge, "value")
        self._arrive(child, Derived(Gaussian.of, value) if real else value)
        if not leaf:
            self.choices.append((value, Spec((child.size,)) if real else Spec((), int)))

    def _is_leaf(self, slot: Slot) -> bool:
        return len(self.grounding.template.refs[slot.name]) == 1

    def _move(
        self, each: Instance, label: str, rule: Any, args: list[Any], weighs: bool = True
    ) -> Edge:
        edge = self.send(str(each), label, rule, args, Arrays(self._moved_parts), each.factor)
        if weighs and rule is not rules.sample:
            self.log_weights.append(part(edge, "log_weight"))
        if rule in (rules.sample, rules.read, rules.impose):
            self.vectors |= {k: Derived(lambda x, k=k: x.vectors[k], edge) for k in self.vectors}
        return edge

    def _moved_parts(self, moved: rules.Moved) -> dict[str, Any]:
        labels = self.labels
        found = {
            f"{slot} mean": labels.array(vector.mean, self.axes, labels.axis(slot))
            for slot, vector in moved.vectors.items()
        }
        if moved.log_weight is not None:
            found["log_weight"] = labels.array(moved.log_weight, self.axes)
        return found

    def _weighed_parts(self, weighed: rules.Weighed) -> dict[str, Any]:
        numbers = {
            "log_evidence": float(weighed.log_evidence),
            "effective": float(weighed.effective),
        }
        return {"probs": self.labels.array(weighed.shares, self.axes), **numbers}


class Replay(ParticleWork):
    """The same step for particles whose `choices` are `given`, and so weigh them.

    Each particle is then a Kalman filter. The arguments are otherwise those of `ParticleWork`.

    Attributes
    ----------
    supports
        For each draw, which of its components could vary; see `rules.Moved`.
    """

    def __init__(self, tag: str, given: Any, *args: Any) -> None:
        self.tag, self._given, self.supports = tag, given, list[Any]()
        super().__init__(*args)

    def moved(self, name: str, label: str, rule: Any, args: list[Any]) -> Edge:
        """Add a send of ``rule(*args, vectors)``, whose result has the vectors from then on."""
        edge = self.send(name, label, rule, [*args, dict(self.vectors)], Arrays(self._moved_parts))
        self.vectors |= {k: Derived(lambda x, k=k: x.vectors[k], edge) for k in self.vectors}
        return edge

    def _axes(self, modes: list[Slot], particles: Slot) -> tuple[Slot, ...]:
        return (particles,)

    def _next(self, later: int = 0) -> Derived:
        return Derived(operator.itemgetter(len(self.choices) + later), self._given)

    def _enumerate(self, slot: Slot) -> None:
        self._arrive(slot, states := self._next())
        self.choices.append((states, Spec((), int)))

    def _draw(self, each: Instance, ports: dict[str, Any]) -> Edge:
        args = [list(ports.values()), [*map(self._next, range(len(ports)))], dict(self.vectors)]
        edge = self._move(each, "follow the path", rules.impose, args)
        self.supports.append(part(edge, "support"))
        return edge

    def _propose(self, each: Instance, child: Slot, density: Any, ports: dict[str, Any]) -> None:
        if self._is_leaf(child):
            return super()._propose(each, child, density, ports)
        value, real = self._next(), self.grounding.is_real(child)
        args = [ports | {each.factor.child: value}]
        self._move(each, "weigh by the density", lambda x: rules.Moved({}, density(**x)), args)
        self._arrive(child, Derived(Gaussian.of, value) if real else value)
        self.choices.append((value, Spec((child.size,)) if real else Spec((), int)))


def _hidden(instance: Instance, port: Affine) -> bool:
    options = (option for atom in port.atoms() for option in instance.options.get(atom, ()))
    return any(option.slot in instance.reals for option in options)
