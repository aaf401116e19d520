"""The hidden variables of a graph in blocks that the approximation holds independent.

Each block is updated by an exact chain pass. Usually there is only one.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.data.problem import Observed, Problem
from factorgraph.engine.program import Edge, Send, Step, scanned
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import Derived, wire
from factorgraph.errors import ScheduleError
from factorgraph.factor import Factor
from factorgraph.families.gaussian import MixtureFamily
from factorgraph.layout.sliced.answers import Answer
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.layout.sliced.messages import Joint, shape
from factorgraph.layout.sliced.slices import Query, Slice, Slicer
from factorgraph.layout.sliced.timeline import Timeline
from factorgraph.messages.discrete import Axes, Weights
from factorgraph.messages.gaussian import Moments
from factorgraph.schedules.chain.binding import InnerPass
from factorgraph.schedules.collapse import KeepLast
from factorgraph.schedules.variational import coupling
from factorgraph.schedules.variational.coupling import Averaged, Coupled, Tempered
from factorgraph.schedules.variational.expected_factors import BeliefInputs
from factorgraph.template import Template
from factorgraph.variables import Ref

Group = frozenset[str]
#: Given an instance, its ports and the probabilities of its modes, returns sends that use them.
Use = Callable[[Instance, dict[str, Any], Derived], list[Send]]


def partition(problem: Problem, line: Timeline, apart: Sequence[str]) -> list[Group]:
    """Return one group if a chain pass is exact on it; else the reals, then groups of discretes."""
    grounding = Grounding(problem, line.shape, line.length)
    hidden = frozenset(variable.name for variable in grounding.hidden)
    alone = [name for name in apart if name in hidden]
    if not alone and not any(p.merged for p in Slicer(grounding, KeepLast(), []).phases()):
        return [hidden]
    reals = frozenset(v.name for v in grounding.hidden if v.kind != "discrete")
    groups = [reals, hidden - reals - set(alone), *(frozenset([name]) for name in alone)]
    return [group for group in groups if group]


class MeanFieldBlocks:
    """The passes of one sweep, over a problem without random parameters.

    Parameters
    ----------
    port_inputs
        Makes the port inputs of a grounding.
    total
        The edge to which the passes add the lower bound on the log evidence.
    uses
        By factor, what to do with each instance's belief.
    about
        References whose joint belief to record.
    """

    def __init__(
        self,
        problem: Problem,
        line: Timeline,
        groups: Sequence[Group],
        port_inputs: Callable[[Grounding], BeliefInputs],
        total: Edge,
        uses: Mapping[Factor, Use],
        about: Sequence[Ref],
    ) -> None:
        self.groups, self.total, self.uses = groups, total, uses
        self.grounding = Grounding(problem, line.shape, line.length)
        self.port_inputs = port_inputs(self.grounding)
        self.instances = {_key(each.factor, each): each for each in self.grounding.instances}
        #: For each instance that spans blocks, each block's belief about its slots there.
        self.marginals: dict[tuple[Instance, Group], Edge] = {}
        self.passes = [Block(problem, line, group, self, about) for group in groups]
        self.answer = next((each.answer for each in self.passes if each.answer), None)
        if about and self.answer is None:
            raise ScheduleError(
                f"The approximation holds {list(about)} independent, so it has no joint belief "
                "about them. Read each on its own."
            )

    def homes(self, factor: Factor) -> list[Group]:
        """Return the groups that a factor reads, in the order of their passes."""
        names = {ref.variable.name for ref in factor.refs}
        return [group for group in self.groups if group & names] or [self.groups[-1]]

    def marginal(self, instance: Instance, group: Group) -> Edge:
        """Return the edge that keeps a block's belief about an instance's slots, at every step."""
        if (instance, group) not in self.marginals:
            reals, modes = _slots(instance, group)
            n = sum(slot.size for slot in reals)
            self.marginals[instance, group] = Edge(
                f"q({', '.join(map(str, reals + modes))}) at {instance}",
                Joint(None, Moments(Spec((n,)), Spec((n, n))))
                if reals
                else Joint(Weights(modes, Spec(shape(modes))), None),
                (*self.grounding.batch, self.grounding.along),
                fill=1 / math.prod(shape(modes)),
                view=MixtureFamily(SlotNaming(self.grounding.template), modes, reals),
            )
        return self.marginals[instance, group]

    def seen_from(
        self, instance: Instance, group: Group, own: Any = None, reals: Any = None
    ) -> tuple[dict[str, Any], Derived]:
        """Return an instance's ports and its modes' weights, under the other blocks' beliefs.

        A block adds its `own` belief once it has one, and until then its `reals` as they stand.
        """
        beliefs = {
            home: own if home == group else self.marginal(instance, home)
            for home in self.homes(instance.factor)
        }
        weights = []
        for home, joint in beliefs.items():
            slots, modes = _slots(instance, home)
            if joint is not None and modes:
                weights.append(Derived(lambda joint: joint.weights, joint))
            if joint is not None and slots:
                reals = coupling.each_vector(slots, joint)
        ports = self.port_inputs.ports(instance, instance.discretes, reals or {})
        return ports, Derived(functools.partial(coupling.independent, instance.discretes), weights)

    def use(self, instance: Instance, group: Group, belief: Edge, _: Any) -> list[Send]:
        """Return the sends that put a block's new belief about an instance to use."""
        factor, homes, sends = instance.factor, self.homes(instance.factor), []
        ports, weights = self.seen_from(instance, group, belief)
        if len(homes) > 1:
            sends.append(
                wire("record", _plain, [belief], self.marginal(instance, group), bookkeeping=True)
            )
        if group != homes[-1]:  # the last block to read a factor counts it, and only that one
            rule = functools.partial(_counted, factor, bool(_slots(instance, group)[0]))
            sends.append(wire(f"discount {instance}", rule, [ports, weights], self.total, add=True))
        elif factor in self.uses:
            sends += self.uses[factor](instance, ports, weights)
        return sends


class Block(InnerPass):
    """The pass that updates one group, to which all other hidden variables count as known."""

    def __init__(
        self,
        problem: Problem,
        line: Timeline,
        group: Group,
        blocks: MeanFieldBlocks,
        about: Sequence[Ref],
    ) -> None:
        template, factors, queries = problem.template, list[Factor](), []
        real = any(template.variables[name].kind != "discrete" for name in group)
        for factor in template.factors:
            if group in (homes := blocks.homes(factor)):
                factors.append(
                    factor if len(homes) == 1 else (Tempered if real else Averaged)(factor)
                )
        others = {name: Observed((), "none") for g in blocks.groups if g != group for name in g}
        own = replace(
            problem,
            template=Template(template.variables, tuple(factors), template.parameters),
            observed={**problem.observed, **others},
        )
        super().__init__(own, line, in_step=False)
        self.port_inputs = _BlockInputs(self.grounding, group, blocks)
        for each in blocks.grounding.instances:
            homes = blocks.homes(each.factor)
            if group in homes and each.steps and (len(homes) > 1 or each.factor in blocks.uses):
                reals, modes = _slots(each, group)
                name = ", ".join(map(str, reals + modes)) or str(each)
                use = functools.partial(blocks.use, each, group)
                queries.append(Query(name, reals, modes, each.steps, use))
        self.answer = None
        if about and all(ref.variable.name in group for ref in about):
            self.answer = Answer(self.arrangement, about, False)
            queries += self.answer.queries
        self.plan(KeepLast(), queries, None)
        if self.answer:
            self.answer.flat = self.flat
        self.steps = self._steps(blocks.total)
        if self.flat:  # each sweep counts afresh
            self.steps.insert(0, wire("start the count", lambda: 0, [], self.unresolved))
        self.steps = scanned(self.grounding.batch[len(problem.batch) :], self.steps)

    def _steps(self, total: Edge) -> list[Step]:
        linked = any(phase.after.discretes or phase.after.reals for phase in self.phases)
        steps = self.sweep(functools.partial(self._forward, total, not linked))
        if linked:
            steps += self.smoothing("ep")
        return steps

    def _forward(self, total: Edge, answering: bool, phase: Slice) -> list[Send]:
        tally = wire(
            "add the step", np.positive, [self.evidence], total, add=True, bookkeeping=True
        )
        return [*self.forward(phase, answering).sends, tally]


class _BlockInputs(BeliefInputs):
    def __init__(self, grounding: Grounding, group: Group, blocks: MeanFieldBlocks) -> None:
        super().__init__(
            grounding, blocks.port_inputs.beliefs, blocks.port_inputs.starts, blocks.port_inputs
        )
        self._group, self._blocks = group, blocks

    def ports(
        self,
        instance: Instance,
        modes: Axes,
        beliefs: Mapping[Slot, Any],
        without: str | None = None,
    ) -> dict[str, Any]:
        factor = instance.factor
        if not isinstance(factor, Coupled):
            return super().ports(instance, modes, beliefs, without)
        whole = self._blocks.instances[_key(factor.original, instance)]
        ports, others = self._blocks.seen_from(whole, self._group, reals=beliefs)
        if isinstance(factor, Tempered):
            return {"ports": ports, "others": others, "zero": np.zeros(1)}
        return {"ports": ports, "others": others, "axes": Derived(lambda: (whole.discretes, modes))}


def _key(factor: Factor, instance: Instance) -> tuple[Factor, tuple[int, ...]]:
    return factor, tuple(instance.member.values())


def _slots(instance: Instance, group: Group) -> tuple[Axes, Axes]:
    """Return the reals and the discretes of an instance that belong to a group."""
    return (
        tuple(slot for slot in instance.reals if slot.name in group),
        tuple(slot for slot in instance.discretes if slot.name in group),
    )


def _plain(joint: Joint) -> Joint:
    return joint._replace(moments=joint.moments and joint.moments._replace(free=None))


def _counted(factor: Factor, tempered: bool, ports: dict[str, Any], weights: Any) -> Any:
    if tempered:
        return -coupling.average(weights, coupling.misfit(factor, ports).expected)
    return -coupling.average(weights, coupling.log_density(factor, ports))
