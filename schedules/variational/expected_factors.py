"""The readers of random parameters as ordinary factors, averaged over beliefs about those.

With them in place a graph has no random parameters left, and any chain pass can run on it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.linalg import pick
from factorgraph.engine.program import Edge, Index
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.wiring import Derived
from factorgraph.factor import Factor, random_port
from factorgraph.layout.sliced.grounding import Grounding, Instance, Slot
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.layout.wrapper import Wrapper, layers, zero_reading
from factorgraph.messages.conjugate import Conjugate
from factorgraph.messages.discrete import Axes
from factorgraph.messages.gaussian import Gaussian, end_to_end, gaussian
from factorgraph.schedules.variational.parameters import RandomParameter
from factorgraph.template import Template
from factorgraph.variables import SWEEP, Ref, Variable, is_random

#: The `Conjugate` rule behind each way of weighing an outcome.
EVIDENCE = {
    "expected": "expected_log_density",
    "predictive": "log_predictive",
    "plug-in": "plug_in_log_density",
}
Evidence = Literal["expected", "predictive", "plug-in", "none"]


class WithBeliefs(Wrapper):
    """A wrapper whose rules get a belief in each port that held a random parameter.

    Those ports now hold the number of the member that is read, and `BeliefInputs` looks it up.
    """

    def __init__(self, original: Factor, parameters: Mapping[str, RandomParameter]) -> None:
        refs = {port: ref for port, ref in original.ports.items() if is_random(ref)}
        self.random = {port: parameters[ref.variable.name] for port, ref in refs.items()}
        super().__init__(original, **{k: v.index(original, k) for k, v in self.random.items()})


class ExpectedFactor(WithBeliefs):
    """Base of the wrappers of a likelihood that has one random `parameter`, in its `port`.

    Their rules also get `present`, which is false where `leaf`, a child that nothing else reads,
    has no data. There the factor only predicts, and teaches its parameter nothing. For a parameter
    that is held by response, they get `seen` too, which says the same of each component.
    """

    def __init__(
        self,
        original: Factor,
        parameters: Mapping[str, RandomParameter],
        evidence: Evidence,
        leaf: Ref | None,
    ) -> None:
        super().__init__(original, parameters)
        self.port, self.parameter = next(iter(self.random.items()))
        self.evidence, self.leaf = evidence, leaf

    def split(self, ports: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the belief, and the likelihood's other ports."""
        others = {k: v for k, v in ports.items() if k in self.original.ports and k != self.port}
        return ports[self.port], others

    def parameter_message(self, **ports: Any) -> Tree:
        """Return the sufficient statistics, or zeros where a `whole` is given and is false."""
        belief, others = self.split(ports)
        outcome = self.original.rules.outcome(**others)
        if "seen" in ports:
            outcome = outcome._replace(seen=ports["seen"])
        found = belief.statistics(outcome)
        if "whole" not in ports:
            return found
        return tree.apply(lambda x: np.where(ports["whole"], x, 0.0), found)


class ExpectedDensity(ExpectedFactor):
    """The whole message, where the likelihood reads no hidden real."""

    def log_density(self, present: Array = None, **ports: Any) -> Array:
        """The expected log density, or whichever evidence was asked for."""
        if self.evidence == "none":
            return np.zeros(())
        belief, others = self.split(ports)
        outcome = self.original.rules.outcome(**others)
        score = getattr(belief, EVIDENCE[self.evidence])(outcome)
        if present is None:
            return score
        return np.where(present, score, belief.log_predictive(outcome))


class ExpectedGaussian(ExpectedFactor):
    """The Gaussian part of a regression's message: the mean weights, and the expected precision."""

    child = "out"
    linear = True

    def forward(self, **ports: Any) -> Gaussian:
        """``offset + mean z + noise``."""
        belief, others = self.split(ports)
        regressors, offset = self.original.rules.design(**others)
        return belief.response(regressors, self.evidence == "predictive") + offset


class VarianceCorrection(ExpectedFactor):
    """The rest of that message: the parameters' own variance, as a reading of zero."""

    child = "zero"
    linear = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.ports["zero"] = zero_reading()

    def forward(self, present: Array = True, **ports: Any) -> Gaussian:
        """Its half square is ``n z' inv(precision) z / 2 - log_scale``."""
        belief, others = self.split(ports)
        others.pop("out", None)
        regressors, _ = self.original.rules.design(**others)
        seen = [ports["seen"]] if "seen" in ports else []
        doubt = np.sqrt(np.maximum(-2 * belief.log_scale(*seen), 0.0))[..., None]
        vector = gaussian(end_to_end([belief.penalty(regressors, *seen), doubt]))
        return half_square(vector.scaled(np.where(present, 1.0, 0.0)[..., None]))


class Start(Factor):
    """Weighs a selector's states by its starting responsibilities, in the first sweep only."""

    def __init__(self, selector: Variable) -> None:
        super().__init__(state=selector)
        self.dims = selector.over

    def log_density(self, state: Array, start: Array, sweep: Array) -> Array:
        """``log start[state]``, and later nothing."""
        return pick(np.where(sweep == 0, start, 0.0)[None], state, -1)


def expected_factor(factor: Factor) -> ExpectedFactor | None:
    """Return the `ExpectedFactor` that a factor is or wraps, if there is one."""
    return next((each for each in layers(factor) if isinstance(each, ExpectedFactor)), None)


def half_square(vector: Gaussian) -> Gaussian:
    """Return the vector whose log density at zero is ``-|vector|^2 / 2``, with no constant."""
    noisy = vector + Gaussian.standard(vector.size)
    return noisy.scaled(np.full(1, 1 / math.sqrt(2 * math.pi)))


def hidden_reals(problem: Problem, factor: Factor) -> bool:
    """Tell whether a factor reads a real variable that the data leave unknown anywhere."""
    variables = (ref.variable for ref in factor.refs)
    return any(v.kind == "real" and not problem.complete(v.name) for v in variables)


def with_expected_factors(
    problem: Problem,
    parameters: Mapping[str, RandomParameter],
    evidence: Evidence | Callable[[Factor, RandomParameter], Evidence],
    leaves: bool = True,
    starts: tuple[str, ...] = (),
) -> Problem:
    """Return the problem with expected factors in place of those that read a random parameter.

    With `leaves`, a child that nothing else reads is left out of the learning where it has no data.
    """
    template, factors = problem.template, list[Factor]()
    for factor in template.factors:
        port = random_port(factor)
        if port is None:
            factors.append(factor)
        elif not factor.has.prior:
            parameter, child = parameters[factor.ports[port].variable.name], factor.defines
            name = child.variable.name if child is not None else ""
            alone = leaves and is_leaf(template, name) and not problem.complete(name)
            how = evidence(factor, parameter) if callable(evidence) else evidence
            kinds: list[type[ExpectedFactor]] = [ExpectedDensity]
            if hidden_reals(problem, factor):
                kinds = [ExpectedGaussian, *[VarianceCorrection] * (how == "expected")]
            factors += [kind(factor, parameters, how, child if alone else None) for kind in kinds]
    return with_factors(problem, [*factors, *(Start(template.variables[n]) for n in starts)])


def is_leaf(template: Template, name: str) -> bool:
    """Tell whether a variable is the child of one factor, and read by no other."""
    refs = template.refs.get(name, [])
    return len(refs) == 1 and any(factor.defines is refs[0] for factor in template.factors)


def with_factors(problem: Problem, factors: Sequence[Factor]) -> Problem:
    """Return the problem with other factors, and without the random parameters."""
    template = problem.template
    variables = {name: v for name, v in template.variables.items() if v.kind != "random"}
    return replace(problem, template=Template(variables, tuple(factors), template.parameters))


class BeliefInputs(PortInputs):
    """Port inputs that also give `WithBeliefs` its beliefs, and `Start` its responsibilities.

    `beliefs` has, by parameter, a message about all its members; `starts` has an edge by selector.
    The input edges are those of `sharing`, if that is given.
    """

    def __init__(
        self,
        grounding: Grounding,
        beliefs: Mapping[str, Any],
        starts: Mapping[str, Edge] | None = None,
        sharing: PortInputs | None = None,
    ) -> None:
        super().__init__(grounding)
        self.beliefs, self.starts = beliefs, starts or {}
        if sharing is not None:
            self._edges, self._loaders = sharing._edges, sharing._loaders

    def ports(
        self,
        instance: Instance,
        modes: Axes,
        beliefs: Mapping[Slot, Any],
        without: str | None = None,
    ) -> dict[str, Any]:
        """Return an instance's ports as its rules take them."""
        ports = super().ports(instance, modes, beliefs, without)
        return self._with_beliefs(instance.factor, ports) | self.extras(instance)

    def stacked(
        self,
        members: Sequence[Instance],
        modes: Axes,
        beliefs: Mapping[Slot, Any],
        without: str | None = None,
    ) -> dict[str, Any]:
        """Return the `ports` of several instances of one factor, along a new first axis."""
        ports = super().stacked(members, modes, beliefs, without)
        flags, lead = [self.extras(each) for each in members], (-1, *(1,) * len(modes))

        def together(xs: list[Array]) -> Array:
            return np.stack(xs).reshape(lead + np.shape(xs[0]))

        return self._with_beliefs(members[0].factor, ports) | {
            name: Derived(together, [each[name] for each in flags]) for name in flags[0]
        }

    def extras(self, instance: Instance) -> dict[str, Any]:
        """Return what a factor's rules take besides its ports, such as which data are there."""
        if isinstance(instance.factor, Start):
            slot = instance.discretes[0]
            return {"start": self._at(self.starts[slot.name], slot), "sweep": Index(SWEEP)}
        factor = expected_factor(instance.factor)
        if factor is None or factor.leaf is None:
            return {}
        slot = instance.options[factor.leaf][0].slot
        flags = {"present": self._present(slot)}
        if factor.parameter.by_response and slot.name in self.grounding.observed:
            flags["seen"] = Derived(seen_in, self.data(slot))
        return flags

    def members(self, belief: Conjugate, index: Array) -> Conjugate:
        """Return the belief about the members that an index array picks."""
        return belief[index.astype(int)]

    def member(self, instance: Instance, modes: Axes) -> Derived:
        """Return which member of its parameter a reader reads, for each state of some modes."""
        factor = expected_factor(instance.factor)
        assert factor is not None
        return self._coefficient(instance, factor.ports[factor.port], modes)

    def _with_beliefs(self, factor: Factor, ports: dict[str, Any]) -> dict[str, Any]:
        return ports | {
            port: Derived(self.members, self.beliefs[parameter.name], ports[port])
            for layer in layers(factor)
            if isinstance(layer, WithBeliefs)
            for port, parameter in layer.random.items()
        }

    def _present(self, slot: Slot) -> Derived:
        if slot.name not in self.grounding.observed:
            return Derived(lambda: np.False_)
        return Derived(lambda reading: seen_in(reading).any(), self.data(slot))


def seen_in(reading: Array) -> Array:
    """Tell which entries of a real or a discrete reading are there."""
    return ~np.isnan(reading) if reading.dtype == float else reading >= 0
