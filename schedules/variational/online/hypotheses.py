"""Several hypotheses about a switching chain's path, each with its own parameters' beliefs."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.errors import ScheduleError
from factorgraph.factor import Factor, random_port
from factorgraph.families import Arrays, scalar
from factorgraph.families.gaussian import MixtureFamily
from factorgraph.layout.sliced.answers import Answer, Arrangement
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.layout.sliced.messages import shape
from factorgraph.layout.sliced.slices import changes
from factorgraph.layout.wrapper import layers
from factorgraph.messages.conjugate import Conjugate
from factorgraph.messages.discrete import Axes, agrees, align
from factorgraph.results.beliefs import Axis
from factorgraph.schedules.recurrence import sliced
from factorgraph.schedules.variational import starts
from factorgraph.schedules.variational.expected_factors import (
    Evidence,
    expected_factor,
    hidden_reals,
)
from factorgraph.schedules.variational.online import hypothesis_rules as rules
from factorgraph.schedules.variational.online import merging
from factorgraph.schedules.variational.online.hidden_reals import BY_HYPOTHESIS, HiddenReals
from factorgraph.schedules.variational.online.hypothesis_rules import HypothesisStates, Parents
from factorgraph.schedules.variational.online.updates import Memory, OnlineInputs, Updates, child_of
from factorgraph.schedules.variational.parameters import RandomParameter
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    from factorgraph.schedules.variational.online.schedules import Hypotheses

#: The most hypotheses times states. Pruning compares every pair of them, at every step.
MOST_BRANCHES = 4096


class PathInputs(OnlineInputs):
    """Port inputs whose leading axis runs over hypotheses, each with its own states and beliefs."""

    def __init__(
        self, own: OnlineInputs, beliefs: Mapping[str, Any], path: Mapping[Slot, Any]
    ) -> None:
        super().__init__(own.grounding, beliefs, sharing=own)
        self._path = path

    def states(self, slot: Slot, modes: Axes) -> Any:
        """Return a state along the path; or else a known variable's, or every state of a mode."""
        return self._path[slot] if slot in self._path else super().states(slot, modes)

    def members(self, belief: Any, index: Array) -> Any:
        """Return each hypothesis's belief about the members that it picks."""
        count = len(tree.leaves(belief)[0])
        return belief[np.arange(count).reshape(-1, *(1,) * (index.ndim - 1)), index.astype(int)]


class BranchingUpdates(Updates):
    """The steps of `Hypotheses`: branch on the next state, weigh, prune, and learn."""

    how: "Hypotheses"
    decides_from_beliefs = True

    def __init__(
        self, problem: Problem, how: "Hypotheses", role: str, asked: sliced.Questions
    ) -> None:
        count = how.keep.k
        super().__init__(problem, how, role, asked, (count,))
        self.grounding = grounding = Grounding(self.problem, self.line.shape, self.line.length)
        self.port_inputs = OnlineInputs(grounding, {})
        discretes = tuple(_discretes(grounding, self.decisions))
        self.chain, self._others = discretes[0], discretes[1:]
        states = math.prod(shape((self.chain, *self._others)))
        if count * states > MOST_BRANCHES:
            raise ScheduleError(
                f"{count:,} hypotheses over the {states:,} states of "
                f"{', '.join(repr(str(x)) for x in (self.chain, *self._others))} "
                f"make more than {MOST_BRANCHES:,} branches a step. Keep fewer."
            )
        self._labels = SlotNaming(grounding.template)
        self._axis = Slot("hypothesis", count)
        whole, self._family = Spec((count,), int), Arrays(self._parts)
        self.paths = Edge(
            "hypotheses",
            HypothesisStates(Spec((count,)), whole, whole, whole),
            problem.batch,
            view=self._family,
        )
        dims, view = (*problem.batch, TIME), scalar("log_evidence")
        self.evidence = Edge("log evidence", Spec(), dims, view=view)
        arrangement = Arrangement(grounding, ())
        self.answers = {v.name: Answer(arrangement, [v], False) for v in grounding.hidden}
        self.answers |= sliced.answers(arrangement, asked)
        self._queries = [query for answer in self.answers.values() for query in answer.queries]
        read = [slot for each in self._queries for slot in each.reals]
        read += [slot for each in self.decisions for slot in each.reals]
        self._reals = HiddenReals(grounding, read, count, problem.batch) if read else None
        #: Each hypothesis's states, as far back as is asked. The chain's latest is in `paths`.
        self._history = {
            slot: Edge(f"history({slot})", whole, problem.batch, view=Arrays(self._history_parts))
            for each in self._queries
            for old in each.discretes
            for slot in map(old.current.older, range(old.lag or 0))
            if slot != self.chain
        }
        self._usage, self._spans = None, Edge("steps to merge and to retire", Spec((2,)))
        if how.merge is not None or how.retire is not None:
            like = {"steps": Spec((count, self.chain.size))}
            self._usage = Edge("use of states", like, problem.batch, view=BY_HYPOTHESIS)
        cuts = changes([*grounding.instances, *self.decisions], self.line.length)
        self.bodies = [(t, self._step(t)) for t in sorted(cuts - {self.line.length})]

    def constants(self, problem: Problem, how: Any) -> dict[Edge, Tree]:
        """Also return the steps after which states merge, and below which they retire."""
        spans = np.array([how.merge or np.inf, how.retire or 0.0], float)
        return super().constants(problem, how) | ({self._spans: spans} if self._usage else {})

    def initial(self, problem: Problem, constants: Mapping[Edge, Tree]) -> dict[Edge, Tree]:
        """Return the priors, and one hypothesis that has opened nothing."""
        alone = np.where(np.arange(self._axis.size) == 0, 0.0, -np.inf)
        priors = {name: constants[memory.prior] for name, memory in self.memories.items()}
        alike = starts.alike(problem, problem.template.variables[self.chain.name], priors)
        on_demand = self.how.on_demand
        if on_demand is None:
            on_demand = alike and any(f.opens_states for f in problem.template.factors)
        if on_demand and not alike:
            raise ScheduleError(
                f"The states of {self.chain.name!r} differ before any data, so they cannot open in "
                "order. Give them one prior, or pass on_demand=False."
            )
        if self._usage is not None and not on_demand:
            raise ScheduleError(
                f"Only states that open on demand can merge or retire, and those of "
                f"{self.chain.name!r} do not. Give them one prior, and a Sticky chain."
            )
        opened = 0 if on_demand else self.chain.size
        return super().initial(problem, constants) | {
            self.paths: HypothesisStates(alone, 0, opened, 0)
        }

    def best(self, belief: Conjugate, batch_rank: int) -> Conjugate:
        """Return the heaviest hypothesis's belief."""
        return belief[(slice(None),) * batch_rank + (0,)]

    def carries(self, t: int) -> object:
        """Return the earlier states and the reals that a hypothesis remembers."""
        return set(self._history), self._reals and self._reals.carried

    def _evidence(self, problem: Problem, factor: Factor, parameter: RandomParameter) -> Evidence:
        found = super()._evidence(problem, factor, parameter)
        return "predictive" if hidden_reals(problem, factor) else found

    def _step(self, t: int) -> list[Send]:
        active = [each for each in self.grounding.instances if t in each.steps]
        beliefs = {name: memory.belief for name, memory in self.memories.items()}
        parents = Edge("parents", view=self._family)
        sends = self._choose(t, active, beliefs, parents)
        path = self._path(parents)
        port_inputs, modes = PathInputs(self.port_inputs, beliefs, path), (self._axis,)
        reals, moments, corrections = self._reals, None, None
        if reals:
            parent = Derived(lambda found: found.parent, parents)
            inherited = {name: Derived(operator.getitem, x, parent) for name, x in beliefs.items()}
            before = PathInputs(self.port_inputs, inherited, path)
            moments, corrections, more = reals.update(t, active, before, modes, parent)
            sends += more
        for memory in self.memories.values():
            sends.append(self._learn(memory, active, port_inputs, parents, corrections))
        if self._usage is not None and self.role != "prediction":
            sends.append(self._review(self._usage, parents))

        def part(slots: Sequence[Slot]) -> Any:
            return (
                Derived(functools.partial(reals.part, slots), moments) if reals and slots else None
            )

        for query in self._queries:
            slots = query.discretes
            view = MixtureFamily(self._labels, slots, query.reals)
            belief = Edge(f"belief({query.name})", view=view)
            args = [self.paths, [path[slot] for slot in slots], part(query.reals)]
            sends.append(
                wire("sum over hypotheses", functools.partial(rules.marginal, slots), args, belief)
            )
            sends += query.then(belief, None)
        if self._history:
            newer = [path[slot] for slot in self._history]
            sends.append(wire("remember", tuple, [newer], tuple(self._history.values())))
        shares = Derived(lambda paths: np.exp(paths.log_weight), self.paths)
        for each in self.decisions:
            if t in each.steps:
                means = {x: Derived(lambda found: found.mean, part([x])) for x in each.reals}
                sends.append(
                    self.decide(each, port_inputs.ports(each, modes, means, "out"), shares)
                )
        return sends

    def _choose(
        self, t: int, active: Sequence[Instance], beliefs: Mapping[str, Edge], parents: Edge
    ) -> list[Send]:
        """Return the sends that weigh every continuation of every hypothesis, and keep the best."""
        modes = (self._axis, self.chain, *self._others)
        previous = Derived(lambda paths: align(paths.state, modes[:1], modes), self.paths)
        port_inputs = PathInputs(self.port_inputs, beliefs, {self.chain.older(): previous})
        sends: list[Send] = []
        tables = {e: self._score(port_inputs, e, modes, sends) for e in active if not e.reals}
        moves = [table for each, table in tables.items() if child_of(each) == self.chain]
        scores: list[Any] = [table for table in tables.values() if table not in moves]
        if self._reals:
            density, more = self._reals.weigh(t, active, port_inputs, modes)
            scores.append(Edge("readings", view=self._table(modes)))
            sends += [
                *more,
                wire("log density", lambda x: x + np.zeros(shape(modes)), [density], scores[-1]),
            ]
        for slot in self._others:
            scores.append(Derived(agrees, port_inputs.states(slot, modes), port_inputs.data(slot)))
        readers = (e for e in active if expected_factor(e.factor) and child_of(e) != self.chain)
        learning = any(self.chain in each.discretes for each in readers)
        rule = functools.partial(rules.branch, shape(modes), learning, t > 0)
        args = [self.paths, moves, scores, self.port_inputs.data(self.chain), self._usage]
        branches = Edge("branches", view=self._family)
        sends.append(wire("branch and weigh", rule, args, (branches, self.evidence)))
        rule = functools.partial(rules.prune, self.how.keep, math.prod(shape(self._others)))
        label = f"choose by {self.how.keep}"
        return [*sends, wire(label, rule, [branches, self.paths], (self.paths, parents))]

    def _path(self, parents: Edge) -> dict[Slot, Any]:
        """Return each survivor's state of every discrete slot that it knows."""
        path = {
            self.chain: Derived(lambda paths: paths.state, self.paths),
            self.chain.older(): Derived(lambda found: found.state, parents),
        }
        for i, slot in enumerate(self._others):
            stride = math.prod(shape(self._others[i + 1 :]))
            path[slot] = Derived(lambda x, k, n: x.others // k % n, parents, stride, slot.size)
        for slot, edge in self._history.items():
            path[slot.older()] = Derived(lambda x, found: x[found.parent], edge, parents)
        return path

    def _score(
        self, port_inputs: PathInputs, instance: Instance, modes: Axes, sends: list[Send]
    ) -> Edge:
        factor = instance.factor
        rule, ports = factor.rules.log_density, port_inputs.ports(instance, modes, {})
        if any(layer.opens_states for layer in layers(factor)):
            opened = Derived(rules.open_count, self.paths, self.port_inputs.data(self.chain))
            ports["opened"] = Derived(lambda x: align(x, modes[:1], modes), opened)
        edge = Edge(str(instance), view=self._table(modes))
        sends.append(wire("log density", lambda ports: rule(**ports), [ports], edge, source=factor))
        return edge

    def _table(self, modes: Axes) -> Arrays:
        return Arrays(lambda values: {"log_weight": self._labels.array(values, modes)})

    def _learn(
        self,
        memory: Memory,
        active: Sequence[Instance],
        port_inputs: PathInputs,
        parents: Edge,
        corrections: Any,
    ) -> Send:
        modes, lessons = (self._axis,), []
        for each in active if self.role != "prediction" else ():
            factor = expected_factor(each.factor)
            if factor is None or factor.parameter is not memory.parameter:
                continue
            if self._reals and each.reals:
                lesson = functools.partial(rules.filtered_lesson, self._reals.names[each])
                given = corrections
            else:
                given = port_inputs.ports(each, modes, {})
                del given[factor.port]  # the belief is the parent's, which the rule looks up itself
                lesson = functools.partial(rules.observed_lesson, factor)
            lessons.append(Derived(lesson, given, port_inputs.member(each, modes)))
        # Only the members that learn need solving again, unless all of them forget.
        all_forget = self.role != "prediction" and not memory.weighted
        args = [memory.prior, memory.belief, memory.statistics, memory.forgetting, parents, lessons]
        rule = functools.partial(rules.learn, all_forget)
        outputs = memory.belief, memory.statistics
        return wire("inherit, and learn", rule, args, outputs, source=memory.parameter.node)

    def _review(self, usage: Edge, parents: Edge) -> Send:
        """Return the send that merges and retires states, with the members that they select."""
        memories = [m for m in self.memories.values() if _by_state(m.parameter, self.chain)]
        learned = [merging.Members(m.belief, m.statistics) for m in memories]

        def rule(parents: Parents, spans: Array, usage: Any, *more: Any) -> Tree:
            steps = usage["steps"][parents.parent]
            paths, steps, learned = merging.reviewed(spans[0], spans[1], steps, *more)
            return paths, {"steps": steps}, learned

        args = [parents, self._spans, usage, self.paths, [m.prior for m in memories], learned]
        return wire("merge and retire", rule, args, (self.paths, usage, learned))

    def _history_parts(self, states: Array) -> dict[str, Any]:
        return {"state": self._labels.array(states, (self._axis,))}

    def _parts(self, message: "HypothesisStates | Parents") -> dict[str, Any]:
        axis = Axis("hypothesis", range(len(message.state)))
        return {name: self._labels.array(x, (), axis) for name, x in message._asdict().items()}


def _discretes(grounding: Grounding, decisions: Sequence[Instance]) -> list[Slot]:
    """Return the switching chain, and then any discrete slots that each step draws afresh."""
    slots = (slot for variable in grounding.hidden for slot in grounding.slots(variable))
    hidden = [slot for slot in slots if not grounding.is_real(slot)]
    users = [*grounding.instances, *decisions]
    linked = {x.current for each in users for x in each.discretes if x != x.current}
    chains = [slot for slot in hidden if slot in linked] or hidden[:1]
    if len(chains) != 1 or any(slot.lag is None for slot in hidden):
        raise ScheduleError(
            "Hypotheses are about one discrete variable over time, and any others must be drawn "
            f"afresh at each step, but {hidden or 'none'} would be hidden. Use schedules.Online()."
        )
    for each in users:
        if not set(each.discretes) <= {*hidden, chains[0].older()}:
            raise ScheduleError(
                f"A hypothesis remembers one step of {chains[0]}; {each} reads more."
            )
    return chains + [slot for slot in hidden if slot not in chains]


def _by_state(parameter: RandomParameter, chain: Slot) -> bool:
    """Tell whether a parameter has a member for each state, and refuse if it has several."""
    picks = [
        [at for at in factor.ports[random_port(factor) or ""].picks.values() if isinstance(at, Ref)]
        for factor in parameter.readers
    ]
    if not any(at.variable.name == chain.name for each in picks for at in each):
        return False
    simple = all([str(at) for at in each] == [chain.name] for each in picks)
    if not simple or parameter.members != chain.size:
        raise ScheduleError(
            f"States can merge or retire only if each has one member of {parameter.name!r}, "
            f"selected by the current {chain.name!r} alone."
        )
    return True
