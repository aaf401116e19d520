"""The messages to and from one random parameter, within a sweep."""

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import cond
from factorgraph.engine.program import Edge, Index, Send, Step, scanned
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.families import Arrays, Family
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.layout.sliced.messages import shape
from factorgraph.messages.conjugate import Conjugate, weighted
from factorgraph.schedules.variational.expected_factors import SWEEP, BeliefInputs, ExpectedFactor
from factorgraph.schedules.variational.parameters import RandomParameter

_tally = functools.partial(wire, bookkeeping=True)


class Learner:
    """A parameter's edges. Each reader tallies its statistics by mode, and hands them over once."""

    def __init__(self, parameter: RandomParameter, batch: Sequence[str]) -> None:
        self.parameter, name, example = parameter, parameter.name, parameter.example
        like, view = tree.spec_of(example), Arrays(parameter.label)
        self.prior = Edge(f"prior({name})", like, view=view)
        self.kept = Edge(f"result({name})", like, tuple(batch), view=view)
        #: Local, so that the passes work out what they need of it once, and not at every step.
        self.belief = Edge(f"q({name})", view=view)
        self._empty = example.no_statistics()
        self.statistics = Edge(
            f"statistics({name})",
            tree.spec_of(self._empty),
            tuple(batch),
            fill=0.0,
            view=statistics_family("member"),
        )
        self._tallies: dict[Instance, Edge] = {}

    def recall(self) -> Send:
        """Return the send that starts a sweep which learns nothing."""
        return _tally("recall", lambda belief: belief, [self.kept], self.belief)

    def update(self) -> Send:
        """Return the send that starts a sweep: the prior and the last sweep's statistics."""
        args = [self.prior, self.kept, self.statistics, Index(SWEEP)]
        outputs = (self.belief, self.kept, self.statistics)
        return wire("update", _update, args, outputs, source=self.parameter.node)

    def divergence(self, total: Edge) -> Send:
        """Return the send that takes the belief's distance from its prior off the bound."""
        label = f"less the divergence of q({self.parameter.name})"
        args = [self.belief, self.prior]
        return _tally(label, lambda q, prior: -q.divergence(prior).sum(), args, total, add=True)

    def tally(self, instance: Instance, ports: dict[str, Any], weights: Derived) -> list[Send]:
        """Return the send that adds one step's statistics to an instance's tally."""
        factor = _expected(instance)
        if "present" in ports:
            weights = Derived(lambda w, here: np.where(here, w, 0.0), weights, ports["present"])
        if instance not in self._tallies:
            lead, view = shape(instance.discretes), statistics_family(*map(str, instance.discretes))
            like = tree.apply(lambda x: Spec(x.shape[1:] + lead), self._empty)
            dims = tuple(
                d for d in factor.ports[factor.port].values.dims if d not in instance.member
            )
            self._tallies[instance] = Edge(
                f"{instance} -> {self.parameter.name}",
                Spec(lead) if _constant(instance) else like,
                dims,
                fill=0.0,
                view=Arrays(lambda x: view.label(_modes_first(len(lead), x))),
            )
        tally = self._tallies[instance]
        if _constant(instance):
            return [wire("count", np.positive, [weights], tally, add=True, source=factor)]
        rule = functools.partial(_modes_last, factor)
        return [wire("add statistics", rule, [ports, weights], tally, add=True, source=factor)]

    def collect(self, port_inputs: BeliefInputs) -> list[Step]:
        """Return the steps that move every tally to the members that it is about."""
        steps: list[Step] = []
        for instance, tally in self._tallies.items():
            found = Derived(functools.partial(_modes_first, len(instance.discretes)), tally)
            if _constant(instance):
                ports = port_inputs.ports(instance, instance.discretes, {})
                ports.pop("present", None)
                found = Derived(functools.partial(_statistics, _expected(instance)), ports, tally)
            rule = functools.partial(by_member, self.parameter.members, shape(instance.discretes))
            args = [found, port_inputs.member(instance, instance.discretes)]
            body = [
                _tally(f"collect from {instance}", rule, args, self.statistics, add=True),
                _tally("clear", functools.partial(tree.apply, np.zeros_like), [tally], tally),
            ]
            steps += scanned(tally.dims, body)
        return steps


def by_member(members: int, modes: tuple[int, ...], statistics: Tree, index: Array) -> Tree:
    """Sum statistics that lead with `modes` into the members that `index` gives each mode."""
    belongs = np.arange(members)[:, None] == np.broadcast_to(index, modes).reshape(-1)

    def summed(values: Array) -> Array:
        core = values.shape[len(modes) :]
        rows = np.broadcast_to(values, modes + core).reshape(belongs.shape[1], -1)
        return (np.where(belongs, 1.0, 0.0) @ rows).reshape(members, *core)

    return tree.apply(summed, statistics)


def statistics_family(*lead: str) -> Family:
    """Return the family of counts, or of regressions' statistics, with first axes `lead`."""
    own = [(), ("outcome",), ("term", "term_"), ("outcome", "term", "term_")]
    named = {"whole": ("column", "column_"), "partial": ("outcome", "outcome_")}

    def parts(message: Tree) -> dict[str, Any]:
        arrays = {"_".join(path) or "count": x for path, x in tree.named(message)}
        return {
            name: ((*lead, *(named.get(name) or own[np.ndim(x) - len(lead)])), x)
            for name, x in arrays.items()
        }

    return Arrays(parts)


def _expected(instance: Instance) -> ExpectedFactor:
    return cast(ExpectedFactor, instance.factor)


def _constant(instance: Instance) -> bool:
    """Tell whether the statistics are the same at every step, so that only weights need adding."""
    options = (option for each in instance.options.values() for option in each)
    return all(option.slot in instance.discretes for option in options)


def _statistics(factor: ExpectedFactor, ports: dict[str, Any], weights: Array) -> Tree:
    return weighted(factor.parameter_message(**ports), weights)


def _modes_last(factor: ExpectedFactor, ports: dict[str, Any], weights: Array) -> Tree:
    """As `_statistics`, with the modes last, where compiled code fills its vectors with them."""
    modes, statistics = range(weights.ndim), factor.parameter_message(**ports)
    return tree.apply(lambda x: np.moveaxis(x, modes, range(-len(modes), 0)) * weights, statistics)


def _modes_first(rank: int, statistics: Tree) -> Tree:
    return tree.apply(lambda x: np.moveaxis(x, range(-rank, 0), range(rank)), statistics)


def _update(prior: Conjugate, old: Conjugate, statistics: Tree, sweep: Array) -> Tree:
    new = cond(sweep == 0, lambda: old, lambda: prior.updated(statistics, old))
    return new, new, tree.apply(np.zeros_like, statistics)
