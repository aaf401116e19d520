"""What one step of online learning has in common, however the readings are shared out."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Observed, Problem
from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.wiring import Derived, wire
from factorgraph.errors import GraphError, ScheduleError
from factorgraph.expressions import Affine
from factorgraph.factor import Factor
from factorgraph.families import Arrays
from factorgraph.layout.sliced.answers import Answer
from factorgraph.layout.sliced.grounding import Grounding, Instance, Shape, Slot
from factorgraph.layout.sliced.timeline import Timeline, ends
from factorgraph.layout.wrapper import Wrapper, layers
from factorgraph.messages.conjugate import Conjugate
from factorgraph.messages.conjugate_responses import ByResponse
from factorgraph.messages.conjugate_weights import EstimatedWeights
from factorgraph.messages.discrete import Axes
from factorgraph.messages.elimination import condition
from factorgraph.schedules.recurrence.sliced import Questions
from factorgraph.schedules.variational.expected_factors import (
    BeliefInputs,
    Evidence,
    WithBeliefs,
    expected_factor,
    hidden_reals,
    is_leaf,
    seen_in,
    with_expected_factors,
    with_factors,
)
from factorgraph.schedules.variational.learning import statistics_family
from factorgraph.schedules.variational.parameters import RandomParameter, parameters_of
from factorgraph.template import Template
from factorgraph.variables import TIME, Variable

if TYPE_CHECKING:
    from factorgraph.schedules.variational.online.schedules import Online


def formed(
    problem: Problem,
    how: "Online",
    given: Collection[str],
    partial: Collection[str],
    predicting: bool = False,
) -> Problem:
    """Return a problem in the one form that serves all its steps, given which variables have data.

    Those count as known, and so do the leaves below them: a factor passes over a step at which it
    lacks a value. Selectors stay hidden, with their data as evidence. If the schedule predicts
    leaves, so do those below a hidden real and, when `predicting`, every child of a factor.
    `partial` names those that must be ready for readings which lack only some components.
    """
    template, observed = problem.template, {}
    leaves = {name for name in template.variables if is_leaf(template, name)}
    latent = {n for n, v in template.variables.items() if v.kind == "real"} - leaves - set(given)
    children = {f.defines.name for f in template.factors if isinstance(f.defines, Variable)}
    below = {
        ref.variable.name
        for factor in template.factors
        if any(ref.variable.name in latent for ref in factor.refs)
        for ref in factor.refs
    }
    for name, variable in template.variables.items():
        if variable.kind != "random" and name not in latent:
            gappy = name in below if name in leaves else variable.kind == "discrete"
            gappy |= predicting and name in leaves | children
            gappy &= how.predicts_leaves or variable.kind == "discrete"
            batch = problem.observed[name].batch if name in problem.observed else ()
            observed[name] = Observed(
                batch, "any" if gappy and variable.kind != "input" else "none"
            )
    return replace(problem, observed=observed, partial=frozenset(partial))


class Skippable(Wrapper):
    """A factor that counts as one at any step where a reading that it needs is missing."""

    def log_density(self, whole: Array, **ports: Any) -> Array:
        """The original's, or zero."""
        return np.where(whole, self.original.rules.log_density(**ports), 0.0)


class Partial(Skippable):
    """A `Skippable` that takes what there is of a reading, so long as its other ports are whole."""

    stacks = False

    def __init__(self, original: Factor) -> None:
        super().__init__(original)
        reader, child = expected_factor(original), original.child or ""
        self._gaussian = bool(not reader and child and original.has.forward)
        #: The ports that may lack components, and whether taking the rest is Bayes' rule.
        self.open: tuple[str, ...] = (child,) if self._gaussian else ()
        self.conjugate = not (reader and reader.parameter.correlated)
        if reader and reader.parameter.by_response:
            self.open = ("out", "offset")
        elif original.skips_gaps:
            self.open, self._gaussian = tuple(original.ports), False

    def usable(self, whole: Array, ports: Mapping[str, Array]) -> Array:
        """Tell whether the real ports that must be whole are, and the others hold anything."""
        tests = [seen_in(x).any() if k in self.open else seen_in(x).all() for k, x in ports.items()]
        return whole | functools.reduce(np.logical_and, tests, np.True_)

    def log_density(self, whole: Array, **ports: Any) -> Array:
        """The density of the components that are there, or zero."""
        if not self._gaussian:
            return super().log_density(whole, **ports)
        (child,), (rule, forward) = self.open, self.original.predictor(given=True)
        out = ports[child] if rule == "forward_given" else ports.pop(child)
        predicted = forward(**ports)
        update = condition(predicted - np.where(seen_in(out), out, 0.0), seen=seen_in(out))
        return np.where(whole, update.log_likelihood, 0.0)


class Decider(WithBeliefs):
    """A node that chooses an input, with the beliefs in place of its random parameters."""

    def __init__(self, original: Factor, parameters: Mapping[str, RandomParameter]) -> None:
        super().__init__(original, parameters)
        weights = self.random["parameters"]
        if weights.shape != original.parameter_shape:
            raise GraphError(
                f"{original} needs weights of shape {original.parameter_shape}, but those of "
                f"{weights.name!r} have shape {weights.shape}. Give it the same regressors."
            )

    def decide(self, shares: Array, parameters: Conjugate, **ports: Any) -> Array:
        """The original's, which takes one count of readings for all the responses."""
        belief = parameters.pooled() if isinstance(parameters, ByResponse) else parameters
        return self.original.rules.decide(shares, parameters=belief, **ports)


class OnlineInputs(BeliefInputs):
    """Port inputs that also tell a `Skippable` whether its readings are whole."""

    def extras(self, instance: Instance) -> dict[str, Any]:
        """Return what a factor's rules take besides its ports."""
        flags = super().extras(instance)
        if isinstance(instance.factor, Skippable):
            flags["whole"] = Derived(_whole, list(self._readings(instance).values()))
        return flags

    def ports(
        self,
        instance: Instance,
        modes: Axes,
        beliefs: Mapping[Slot, Any],
        without: str | None = None,
    ) -> dict[str, Any]:
        """Return an instance's ports as its rules take them."""
        ports, factor = super().ports(instance, modes, beliefs, without), instance.factor
        if isinstance(factor, Partial):
            reals = {k: ports[k] for k, x in factor.ports.items() if isinstance(x, Affine)}
            ports["whole"] = Derived(factor.usable, ports["whole"], reals)
        return ports

    def loses(self, instance: Instance) -> Derived:
        """Return whether a gap loses anything. One in a leaf need not."""
        readings, child, factor = self._readings(instance), child_of(instance), instance.factor
        if (
            child is None
            or child not in readings
            or len(self.grounding.template.refs[child.name]) > 1
        ):
            return Derived(lambda xs: ~_whole(xs), list(readings.values()))
        exact = isinstance(factor, Partial) and factor.conjugate and factor.open
        needed = [x for slot, x in readings.items() if not (exact and slot == child)]
        return Derived(lambda xs, x: ~_whole(xs) & seen_in(x).any(), needed, readings[child])

    def _readings(self, instance: Instance) -> dict[Any, Any]:
        variables = self.grounding.template.variables
        slots = (option.slot for each in instance.options.values() for option in each)
        known = (slot for slot in slots if slot not in instance.discretes)
        return {slot: self.data(slot) for slot in known if variables[slot.name].kind != "input"}


def child_of(instance: Instance) -> Slot | None:
    """Return the slot that the factor behind any wrappers is the distribution of, or None."""
    *_, factor = layers(instance.factor)
    return None if factor.defines is None else instance.options[factor.defines][0].slot


class Memory:
    """What is kept of one parameter: the belief, and the statistics so far, taken about it.

    `lead` is the shape of any axes before that of the members.
    """

    def __init__(
        self, parameter: RandomParameter, how: "Online", batch: Axes, lead: tuple[int, ...]
    ) -> None:
        self.parameter, name, example = parameter, parameter.name, parameter.example
        self.weighted = how.weighs(name)

        def like(message: Tree) -> Tree:
            return tree.apply(lambda x: Spec(lead + x.shape), message)

        view = Arrays(lambda belief: parameter.label(belief[(0,) * len(lead)]))
        self.prior = Edge(f"prior({name})", tree.spec_of(example), view=Arrays(parameter.label))
        self.forgetting = Edge(f"forgetting({name})", Spec())
        self.belief = Edge(f"q({name})", like(example), batch, view=view)
        self.statistics = Edge(
            f"statistics({name})",
            like(example.no_statistics()),
            batch,
            view=statistics_family(*["hypothesis"] * len(lead), "member"),
        )


class Updates(ABC):
    """The sends of one step, for each of the phases in which steps are alike.

    Attributes
    ----------
    bodies
        The first step of each phase, with its sends. The last phase has no end.
    answers
        Where the belief about each hidden variable is recorded, and each that was `asked` for.
    evidence
        The edge of each step's log evidence.
    """

    bodies: list[tuple[int, list[Send]]]
    answers: dict[str, Answer]
    evidence: Edge
    port_inputs: OnlineInputs
    grounding: Grounding
    #: Where the steps can be exact: the edge that counts readings that were passed over.
    lost: Edge | None = None
    #: Whether a node that decides may read hidden reals.
    decides_from_beliefs = False

    def __init__(
        self,
        problem: Problem,
        how: "Online",
        role: str,
        asked: Questions,
        lead: tuple[int, ...] = (),
    ) -> None:
        self.how, self.role, self.asked, template = how, role, asked, problem.template
        self.parameters = parameters = parameters_of(problem)
        self.memories = {
            name: Memory(each, how, problem.batch, lead) for name, each in parameters.items()
        }
        if any(isinstance(each.example, EstimatedWeights) for each in self.parameters.values()):
            raise ScheduleError(
                "PointWeights would prune every state that the first reading does not use. "
                "Online, use Dirichlet, with evidence='plug-in' for point estimates."
            )
        self.line = _timeline(problem, asked)
        stood = with_expected_factors(
            problem, parameters, functools.partial(self._evidence, problem)
        )

        def guarded(factor: Factor) -> Factor:
            if not factor.has.log_density or hidden_reals(problem, factor):
                return factor
            whole = problem.partial.isdisjoint(ref.variable.name for ref in factor.refs)
            return Skippable(factor) if whole else Partial(factor)

        self.problem = with_factors(problem, [*map(guarded, stood.template.factors)])
        nodes = deciders(template) if role == "stream" else []
        unseen = [node for node in nodes if hidden_reals(problem, node)]
        if unseen and not self.decides_from_beliefs:
            raise ScheduleError(
                f"{unseen[0]} decides from data, so give those from the first update, "
                "or use schedules.Hypotheses()."
            )
        deciding = with_factors(problem, [Decider(node, parameters) for node in nodes])
        self.decisions = Grounding(deciding, self.line.shape, self.line.length).instances

    @property
    def kept(self) -> set[str]:
        """The variables that there are beliefs about."""
        return {*self.memories, *self.answers}

    def constants(self, problem: Problem, how: "Online") -> dict[Edge, Tree]:
        """Return the priors and the options that are numbers."""
        found: dict[Edge, Tree] = {}
        for name, memory in self.memories.items():
            found[memory.prior] = memory.parameter.prior(problem)
            found[memory.forgetting] = how.kept(name)
        return found

    def initial(self, problem: Problem, constants: Mapping[Edge, Tree]) -> dict[Edge, Tree]:
        """Return what the edges that carry the state hold before any data, unless that is zero."""
        return {each.belief: constants[each.prior] for each in self.memories.values()}

    @abstractmethod
    def best(self, belief: Conjugate, batch_rank: int) -> Conjugate:
        """Return the belief to report, from what a `Memory` holds."""

    @abstractmethod
    def carries(self, t: int) -> object:
        """Return what step `t` hands on about hidden variables, to compare with other updates."""

    def decide(self, instance: Instance, ports: dict[str, Any], shares: Any) -> Send:
        """Return the send that fills in an input, where the data have not."""
        decision: Any = instance.factor
        node = decision.original
        row = self.port_inputs.data(instance.options[node.defines][0].slot)

        def rule(given: Array, shares: Array, ports: dict[str, Any]) -> Array:
            return np.where(np.isnan(given), decision.decide(shares, **ports), given)

        return wire(f"decide by {node}", rule, [row, shares, ports], row, source=node)

    def recall(self) -> tuple[dict[str, Edge], list[Send]]:
        """Return local edges for the beliefs that a step starts from, and the sends to them."""
        edges = {n: Edge(f"before({n})", view=m.belief.view) for n, m in self.memories.items()}
        copy = functools.partial(wire, "recall", lambda belief: belief, bookkeeping=True)
        return edges, [copy([self.memories[name].belief], edge) for name, edge in edges.items()]

    def _evidence(self, problem: Problem, factor: Factor, parameter: RandomParameter) -> Evidence:
        passive = parameter.name in self.how.passive
        if not hidden_reals(problem, factor):
            return "none" if passive else self.how.evidence
        if self.role == "prediction":
            return "predictive"
        if passive:
            raise ScheduleError(f"{factor} reads a hidden real, so it cannot be passive.")
        return "expected"


def deciders(template: Template) -> list[Factor]:
    """Return the nodes that choose an input."""
    return [factor for factor in template.all_factors if factor.has.decide]


def _whole(readings: Sequence[Array]) -> Array:
    return functools.reduce(np.logical_and, [seen_in(x).all() for x in readings], np.True_)


def _timeline(problem: Problem, asked: Questions) -> Timeline:
    """Return a nominal series that is long enough for its last phase to repeat for ever."""
    template = problem.template
    if TIME not in template.dims:
        raise GraphError("Online learning needs a graph over time. Declare the data over='time'.")
    refs = [ref for factor in template.all_factors for ref in factor.refs]
    if late := [ref for ref in refs if (ref.step or 0) < 0]:
        raise GraphError(f"Online learning has no last step, so it cannot read {late[0]}.")
    pivot = 2 * ends([*refs, *(ref for group in asked for ref in group)])[0] + 3
    return Timeline(Shape.over_time(problem), pivot + 2, pivot)
