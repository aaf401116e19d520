"""Online variational Bayes: a filter's step, then each member learns by its responsibility."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.linalg import pick
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.errors import ScheduleError
from factorgraph.factor import Factor
from factorgraph.layout.sliced.answers import Answer
from factorgraph.layout.sliced.grounding import Instance
from factorgraph.layout.sliced.messages import shape
from factorgraph.layout.sliced.slices import Frontier, Query, Slice
from factorgraph.layout.sliced.timeline import needed
from factorgraph.messages.conjugate import Conjugate, added, weighted
from factorgraph.messages.discrete import Axes
from factorgraph.schedules.chain.binding import InnerPass
from factorgraph.schedules.chain.checkpoints import leaving
from factorgraph.schedules.collapse import KeepLast
from factorgraph.schedules.recurrence import sliced
from factorgraph.schedules.variational import coupling, starts
from factorgraph.schedules.variational.expected_factors import (
    ExpectedFactor,
    VarianceCorrection,
    expected_factor,
    with_factors,
)
from factorgraph.schedules.variational.learning import by_member, statistics_family
from factorgraph.schedules.variational.online.updates import (
    Memory,
    OnlineInputs,
    Skippable,
    Updates,
)
from factorgraph.variables import TIME, Variable

if TYPE_CHECKING:
    from factorgraph.schedules.variational.online.schedules import Online

#: A state is in use once its responsibilities add up to this.
IN_USE = 0.5
#: The most joint states of the discrete variables in a window.
MOST_PATHS = 4096


class Turns(Factor):
    """Lets a selector's unused states take data one at a time.

    States with one prior would otherwise share every reading equally and stay alike for ever. The
    first unused state stands for all of them, with their total weight.
    """

    def __init__(self, selector: Variable) -> None:
        super().__init__(state=selector)
        self.dims = selector.over

    def log_density(self, state: Array, usage: Array, label: Array) -> Array:
        """Move the weight of the unused states to the first of them, unless the state is given."""
        unused = usage < IN_USE
        first = np.arange(len(usage)) == np.argmax(np.where(unused, 1, 0))
        logs = np.where(unused, np.log(np.where(first, unused.sum(), starts.FLOOR)), 0.0)
        return pick(np.where(label < 0, logs, 0.0)[None], state, -1)


class _SoftInputs(OnlineInputs):
    usage: Mapping[str, Edge]

    def extras(self, instance: Instance) -> dict[str, Any]:
        if not isinstance(instance.factor, Turns):
            return super().extras(instance)
        slot = instance.discretes[0]
        return {"usage": self.usage[slot.name], "label": self.data(slot)}


class SoftUpdates(Updates):
    """The steps of `Online`."""

    def __init__(self, problem: Problem, how: "Online", role: str, asked: sliced.Questions) -> None:
        super().__init__(problem, how, role, asked)
        variables = problem.template.variables
        _require_few_paths(asked)
        self._selectors = [
            variables[n] for n in starts.selectors(problem) if TIME in variables[n].over
        ]
        self._usage = {
            v.name: Edge(
                f"usage({v.name})", Spec((v.size,)), problem.batch, view=statistics_family(v.name)
            )
            for v in self._selectors
        }
        factors = [*self.problem.template.factors, *map(Turns, self._selectors)]
        self.chain = chain = InnerPass(with_factors(problem, factors), self.line, in_step=False)
        self.grounding, self.evidence = chain.grounding, chain.evidence
        before, self._recall = self.recall()
        self.port_inputs = chain.port_inputs = port_inputs = _SoftInputs(self.grounding, before)
        port_inputs.usage = self._usage
        self.answers = {
            v.name: Answer(chain.arrangement, [v], False) for v in self.grounding.hidden
        } | sliced.answers(chain.arrangement, asked)
        queries = sliced.queries(self.answers, self.line)
        self._found: dict[Instance, Edge] = {}
        for each in [*self.grounding.instances, *self.decisions]:
            reader = expected_factor(each.factor)
            learns = reader is not None and not isinstance(reader, VarianceCorrection)
            if learns or isinstance(each.factor, Turns) or each in self.decisions:
                name = ", ".join(map(str, each.reals + each.discretes)) or str(each)
                note = functools.partial(self._note, each)
                queries.append(Query(name, each.reals, each.discretes, each.steps, note))
        chain.plan(KeepLast(), queries, 2)
        for answer in self.answers.values():
            answer.flat = chain.flat
        if chain.exact and self._conjugate(problem):
            self.lost = Edge(
                "readings passed over", Spec(), problem.batch, view=statistics_family()
            )
        self.bodies = [(phase.steps.start, self._step(phase)) for phase in chain.phases]

    def initial(self, problem: Problem, constants: Mapping[Edge, Tree]) -> dict[Edge, Tree]:
        """Return the priors, with every state in use where those tell the states apart."""
        priors = {name: constants[memory.prior] for name, memory in self.memories.items()}
        return super().initial(problem, constants) | {
            self._usage[v.name]: 0.0 if starts.alike(problem, v, priors) else IN_USE
            for v in self._selectors
        }

    def best(self, belief: Conjugate, batch_rank: int) -> Conjugate:
        """There is only one."""
        return belief

    def carries(self, t: int) -> Frontier:
        """Return the frontier that leaves a step."""
        return leaving(self.chain, t)[0]

    def _note(self, instance: Instance, belief: Edge, _: Any) -> list[Send]:
        self._found[instance] = belief
        return []

    def _step(self, phase: Slice) -> list[Send]:
        self._found = {}
        sends = [*self._recall, *self.chain.forward(phase, True).sends]
        lessons: dict[str, list[Any]] = {name: [] for name in self.memories}
        for each, belief in self._found.items():
            shares = Derived(functools.partial(_shares, each.discretes), belief)
            if isinstance(each.factor, Turns):
                usage = self._usage[each.discretes[0].name]
                sends.append(
                    wire("count", np.positive, [shares], usage, add=True, bookkeeping=True)
                )
            elif factor := expected_factor(each.factor):
                reals = coupling.each_vector(each.reals, belief)
                args = (
                    self.port_inputs.ports(each, each.discretes, reals),
                    self.port_inputs.member(each, each.discretes),
                )
                rule = functools.partial(_lesson, factor, shape(each.discretes))
                lessons[factor.parameter.name].append(Derived(rule, *args, shares))
        if self.role != "prediction":
            sends += [_learn(self.memories[name], found) for name, found in lessons.items()]
        if self.lost is not None:
            lost = [
                self.port_inputs.loses(e) for e in phase.tables if isinstance(e.factor, Skippable)
            ]
            sends.append(
                wire(
                    "count", lambda xs: sum(xs, 0.0), [lost], self.lost, add=True, bookkeeping=True
                )
            )
        learned = {name: each.belief for name, each in self.memories.items()}
        after = OnlineInputs(self.grounding, learned, sharing=self.port_inputs)
        for each in self.decisions:
            if each in self._found:
                shares = Derived(functools.partial(_shares, each.discretes), self._found[each])
                sends.append(
                    self.decide(each, after.ports(each, each.discretes, {}, "out"), shares)
                )
        return needed(sends)

    def _conjugate(self, problem: Problem) -> bool:
        """Tell whether each step is Bayes' rule on data alone, with one reading a member."""
        for parameter in self.parameters.values():
            (reader, *others), own = parameter.readers, {TIME, *parameter.plates}
            picked = any(ref.picks for ref in reader.refs)
            if others or picked or not own.issuperset(reader.dims):
                return False  # readings that share a member are each scored as if alone
        read = [r.variable for p in self.parameters.values() for f in p.readers for r in f.refs]
        known = all(v.kind == "random" or problem.complete(v.name) for v in read)
        return known and self.how.evidence == "predictive" and not self.how.passive


def _require_few_paths(asked: sliced.Questions) -> None:
    """Refuse lags whose discrete states, which the filter carries jointly, would be too many."""
    refs = sorted((ref for group in asked for ref in group), key=lambda ref: ref.delay)
    oldest = {ref.variable.name: ref for ref in refs if ref.variable.kind == "discrete"}.values()
    lagging = [ref for ref in oldest if ref.delay > 1]
    if sum((x.delay + 1) * math.log2(x.variable.size) for x in lagging) > math.log2(MOST_PATHS):
        raise ScheduleError(
            f"Online() smooths by keeping every path back to {lagging}, and those are more than "
            f"{MOST_PATHS:,}. Use a shorter lag, or schedules.Hypotheses(), which keeps the best."
        )


def _shares(modes: Axes, belief: Any) -> Array:
    return coupling.independent(modes, [belief.weights] if modes else [])


def _lesson(
    factor: ExpectedFactor,
    modes: tuple[int, ...],
    ports: dict[str, Any],
    index: Array,
    shares: Array,
) -> tuple[Tree, Array]:
    """Return the statistics that a reader sends each member, and their weight."""
    shares = np.where(ports.get("present", True) & ports.get("whole", True), shares, 0.0)
    message = weighted(factor.parameter_message(**ports), shares), shares
    return by_member(factor.parameter.members, modes, message, index)


def _learn(memory: Memory, lessons: Sequence[Derived]) -> Send:
    def rule(prior: Conjugate, belief: Conjugate, old: Tree, kept: Array, lessons: Tree) -> Tree:
        members = memory.parameter.members
        new, weight = added((prior.no_statistics(), np.zeros(members)), *lessons)
        old = weighted(old, kept ** (weight if memory.weighted else np.ones(members)))
        return prior.absorbed(added(old, new), belief)

    args = [memory.prior, memory.belief, memory.statistics, memory.forgetting, lessons]
    outputs = (memory.belief, memory.statistics)
    return wire("forget a little, and learn", rule, args, outputs, source=memory.parameter.node)
