"""Planning with random parameters: each reader gives way to what is believed of it.

Probabilities are taken at their means. A regression is taken at its mean weights and noise, and the
doubt about how the inputs act is noise that grows with them, which makes the plan cautious. That
noise is a discrete variable, drawn at each step, whose states have the weights' covariance.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from factorgraph.coefficients import Values
from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.errors import ScheduleError
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor, random_port
from factorgraph.graph import Graph
from factorgraph.layout.known_parameters import MEAN, ROOT, KnownCategorical, with_known_parameter
from factorgraph.schedules.planning.bellman.rules import Decision
from factorgraph.schedules.planning.bellman.stage_model import StageModel
from factorgraph.schedules.planning.formulation.problem import Task, decided_names
from factorgraph.schedules.planning.hidden_state.probing import allowed
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref, Variable

#: An input is excited until its estimated effect is this many standard errors from none.
SIGNIFICANT = 3.0
#: Or until this many times the prior's precision shows that it has none.
EXHAUSTED = 1e12


class BelievedReader(NamedTuple):
    """A stand-in, the parameter that it stands for, and which regressors are decided inputs."""

    factor: Factor
    parameter: Ref
    pushed: np.ndarray
    inputs: list[str]


class BelievedGraph:
    """A graph in which no parameter is random, and the numbers that beliefs give it."""

    def __init__(self, template: Template, decided: Any, sizes: Mapping[str, int] | None) -> None:
        self._decided = decided_names(template, decided)
        self._variables = {k: v for k, v in template.variables.items() if v.kind != "random"}
        self._readers: list[BelievedReader] = []
        length = {} if template.timed_arrays else {TIME: 64}
        self._sizes = _plate_sizes(template, {**length, **(sizes or {})})
        factors: list[Factor] = []
        for factor in template.all_factors:
            port = random_port(factor)
            if not factor.has.prior:
                factors += [factor] if port is None else self._standing_in(factor, port)
        self.graph = Graph.of(Template(self._variables, tuple(factors), *template.parts[2:]))

    def informed(self, task: Task, beliefs: Any) -> Task:
        """Return a task with the numbers that some beliefs imply."""
        numbers = dict(task.numbers)
        for factor, parameter, pushed, _ in self._readers:
            belief = beliefs[parameter.variable.name]
            if isinstance(factor, KnownCategorical):
                found = {MEAN: belief.values}
            else:
                mean, root, doubt = _moments(belief.family)
                found = {MEAN: _cases(mean, root, doubt, pushed), ROOT: root}
            for port, values in found.items():
                numbers[factor.ports[port]] = _laid_out(values, parameter)
        return task.replaced(numbers=numbers, learned=True)

    def excited(
        self, task: Task, beliefs: Any, decision: Decision, rng: np.random.Generator
    ) -> Decision:
        """Return a decision in which each input whose effect is still unknown is large enough.

        That is as large as doubles what is known of it, at no more than the cost of a step.
        """
        stage, wanted = task.stage, np.zeros(task.stage.m)
        places = {slot.name: at for slot, at in stage.input_parts.items() if not slot.member}
        for _, parameter, pushed, inputs in self._readers:
            if not len(pushed):
                continue
            mean, root, doubt = _moments(beliefs[parameter.variable.name].family)
            spread = linalg.diagonal(doubt)[..., pushed]
            whitened = np.linalg.solve(root.mT, mean[..., pushed])
            unknown = (whitened**2).sum(-2) < spread * (mean.shape[-2] - 1 + SIGNIFICANT**2)
            unknown &= spread * EXHAUSTED > 1
            # Members that have never been in force know nothing, so go by the one that knows most.
            least = np.where(unknown, spread, 0.0).reshape(-1, len(pushed))
            best = spread.reshape(-1, len(pushed)).argmin(0)
            sizes = np.nan_to_num(_reciprocal(least[best, np.arange(len(pushed))]) ** 0.5)
            for (name, i), size in zip(_components(inputs, self._variables), sizes, strict=False):
                if name in places:
                    at = places[name].start + i
                    wanted[at] = max(wanted[at], size)
        if not wanted.any():
            return decision
        wanted = np.minimum(wanted, _affordable(task)) * rng.choice([-1.0, 1.0], stage.m)
        shares = np.outer(0.5 ** np.arange(12), [1.0, -1.0]).reshape(-1, 1)
        tries = decision.inputs + shares * np.where(abs(decision.inputs) < abs(wanted), wanted, 0.0)
        tries = task.clipped(tries)
        return decision._replace(inputs=next(iter(tries[allowed(task, tries)]), decision.inputs))

    def _standing_in(self, factor: Factor, port: str) -> list[Factor]:
        parameter: Ref = factor.ports[port]
        if not factor.has.outcome or any(np.ndim(x) for x in _fixed(parameter).values()):
            raise ScheduleError(
                f"A controller cannot plan through {factor}. It learns the parameters of "
                "Regression, NormalPrecision and Categorical, whole or picked by fg.select."
            )
        shape, found = factor.parameter_shape, list[Factor]()
        if not factor.has.design:
            stand_in = with_known_parameter(factor, {MEAN: self._array(parameter, shape)})
            self._readers.append(BelievedReader(stand_in, parameter, np.zeros(0, int), []))
            return [stand_in]
        pushed, inputs, start = list[int](), list[str](), 0
        for regressor in (factor.ports[name] for name in factor.regressors):
            size, refs = regressor.size or 1, [x for x in regressor.atoms() if isinstance(x, Ref)]
            if names := [x.variable.name for x in refs if x.variable.name in self._decided]:
                pushed += range(start, start + size)
                whole = size == self._variables[names[0]].size
                inputs += names[:1] if whole else [""] * size
            start += size
        count, case = 2 * shape[0] * len(pushed), None
        if count:
            name = f"doubt {len(self._readers)} about {parameter.variable.name}"
            case = self._variables[name] = Variable(name, "discrete", count, factor.dims)
            even = Coefficient(np.full(count, 1 / count)).resolved(())
            found.append(with_known_parameter(_Doubt(out=case).resolved(), {MEAN: even}))
        weights, root = self._array(parameter, shape, case), self._array(parameter, shape[:1] * 2)
        stand_in = with_known_parameter(factor, {MEAN: weights, ROOT: root})
        self._readers.append(BelievedReader(stand_in, parameter, np.array(pushed, int), inputs))
        return [*found, stand_in]

    def _array(
        self, parameter: Ref, shape: tuple[int, ...], case: Ref | None = None
    ) -> Coefficient:
        """Return a coefficient with an entry of some shape for each member that may be read."""
        plates = tuple(dim for dim in parameter.variable.over if dim not in parameter.picks)
        picks = [parameter.picks.get(dim) for dim in parameter.variable.over]
        selectors = [at for at in (*picks, case) if isinstance(at, Ref)]
        lead = [*(self._sizes[dim] for dim in plates), *(at.variable.size for at in selectors)]
        which = Coefficient(np.ones((*lead, *shape)), selectors)
        which.values = Values(which.source, plates)
        return which


class _Doubt(Factor):
    """Names the variable that stands for the doubt about some weights."""

    child = "out"


def _plate_sizes(template: Template, sizes: Mapping[str, int]) -> Mapping[str, int]:
    """Return the lengths of the plates that parameters share with their readers."""
    refs = [ref for name in template.random for ref in template.refs[name] if ref.free]
    priors = {id(f.defines) for f in template.factors if f.has.prior}
    needed = any(ref.picks or id(ref) not in priors or len(refs) > len(priors) for ref in refs)
    return Problem.read(template, None, sizes).sizes if needed else {}


def _fixed(parameter: Ref) -> dict[str, Any]:
    return {dim: at for dim, at in parameter.picks.items() if not isinstance(at, Ref)}


def _laid_out(values: np.ndarray, parameter: Ref) -> np.ndarray:
    """Return an array over a parameter's plates as a coefficient: shared plates, then picked."""
    over, fixed = parameter.variable.over, _fixed(parameter)
    values = values[tuple(fixed.get(dim, slice(None)) for dim in over)]
    shared = [
        i for i, dim in enumerate(x for x in over if x not in fixed) if dim not in parameter.picks
    ]
    return np.ascontiguousarray(np.moveaxis(values, shared, range(len(shared))))


def _moments(family: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean weights, a root of the noise, and their covariance per unit of noise."""
    parts = {name: values for name, (_, values) in family.summary().items()}
    doubt = np.linalg.inv(parts["precision"]) if family.mean.size else family.mean[..., :0, :]
    if doubt.ndim > family.mean.ndim:  # after partial readings, each response has its own
        doubt = doubt.mean(-3)
    return family.mean, np.linalg.cholesky(parts["noise_cov"]).mT, doubt


def _cases(mean: np.ndarray, root: np.ndarray, doubt: np.ndarray, pushed: np.ndarray) -> np.ndarray:
    """Return equally likely weights with the believed mean, and covariance with those `pushed`.

    The rest of the doubt is left out. It is the same whatever the present input.
    """
    if not len(pushed):
        return mean
    rows = doubt[..., pushed, :]
    rows = np.linalg.solve(np.linalg.cholesky(rows[..., pushed]), rows)
    gaps = np.einsum("...ai,...bj->...abij", root, rows).reshape(
        *mean.shape[:-2], -1, *mean.shape[-2:]
    )
    return mean[..., None, :, :] + gaps.shape[-3] ** 0.5 * np.concatenate([gaps, -gaps], -3)


def _components(names: list[str], variables: Mapping[str, Variable]) -> list[tuple[str, int]]:
    return [(x, i) for x in names for i in range(variables[x].size if x else 1)]


def _reciprocal(values: np.ndarray) -> np.ndarray:
    return np.divide(1.0, values, out=np.zeros_like(values), where=values > 0)


def _affordable(task: Task) -> Any:
    """Return the size at which each input costs what a step now does, fading as time goes on."""
    if task.stage.nonlinear or task.start is None:
        return np.inf
    process, n = StageModel(task), task.stage.n
    branches = process.branches(0)
    cost, state = branches.cost, np.append(task.start.belief.overall_mean, np.zeros(process.m))
    noise = (cost.hessian[:, :, None, :n, :n] * branches.noise).sum((-2, -1)).max() / 2
    step = (abs(cost.moved(state).value).max() + noise) / (1 + task.now / max(task.horizon, 20))
    bend = linalg.diagonal(cost.hessian)[..., n:].max((0, 1))
    return np.where(bend > 0, np.sqrt(2 * step * _reciprocal(bend)), np.inf)
