"""Expectation propagation in which all the reals share one Gaussian, held by a junction tree.

Each count, or reading with heavy tails, has a Gaussian reading that stands in for it. An iteration
solves the linear graph, and then fits every stand-in again under what all the others say. Those are
the iterations of Gauss-Newton, with moments in place of derivatives.
"""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.linalg import join
from factorgraph.engine.program import Edge, Send
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, warn_unconverged
from factorgraph.families import Arrays
from factorgraph.labels import dataset
from factorgraph.layout.flat import Group
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.rows import Rows
from factorgraph.messages.sources import ALONE, Ahead
from factorgraph.options import require_count, require_size
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.gauss_newton.binding import ITERATION, in_numpy, repeated, with_outputs
from factorgraph.schedules.gauss_newton.tangents import Tangents, as_unknown, slopes_by
from factorgraph.schedules.junction.binding import Marginals, both_passes, pattern_key
from factorgraph.schedules.junction.evidence import Evidence, Pattern, recast
from factorgraph.schedules.junction.gaussian.equations import GroupEquations
from factorgraph.schedules.junction.plan import TreePlan
from factorgraph.variables import Ref

if TYPE_CHECKING:
    import xarray as xr

#: Heavy tails are given weights until no belief moves by so many deviations, or for so long.
WEIGHTS_SETTLED, MOST_WEIGHTINGS = 0.1, 30
#: About so many terms are integrated at once, which keeps their grids in the cache.
TERMS_AT_ONCE = 512


class StandIns(NamedTuple):
    """For each term: ``exp(log_mass) * N(argument; at, variance)``. Each is (batch, factors, size).

    `mean` and `spread` are the argument's moments when that was fitted. An infinite variance stands
    for no reading.
    """

    log_mass: Array
    at: Array
    variance: Array
    mean: Array
    spread: Array


class Status(NamedTuple):
    """For each member of a batch: its `iterations`, how many `matched` moments, the last change.

    `rate` is the share of each new stand-in that is taken.
    """

    iterations: Array
    matched: Array
    change: Array
    rate: Array


@dataclass(frozen=True)
class Replaced(Problem):
    """A problem with the `stand_ins` of each group, by the identity of its first factor."""

    stand_ins: Mapping[Hashable, StandIns]


class StandInEquations(Tangents):
    """The Gaussian readings that stand in for a group's terms."""

    def rows(self, evidence: Evidence, shared: bool) -> Rows:
        """Return one row for each term."""
        assert isinstance(evidence.problem, Replaced)
        members = slice(evidence.first, evidence.first + len(evidence.states))
        own = evidence.problem.stand_ins[self.group.identity(0)]
        log_mass, at, variance = (x[members] for x in own[:3])
        (offset, slopes), root = self.line(evidence), 1 / np.sqrt(variance)
        values = root[..., None] * join([slopes, (at - offset)[..., None]], -1, 2)
        extent = root[..., None] * join([abs(slopes), (abs(at) + abs(offset))[..., None]], -1, 2)
        logs = log_mass + np.where(root > 0, np.log(root + (root == 0)) - HALF_LOG_TWO_PI, 0.0)
        return Rows(values, extent, np.zeros(at.shape, bool), logs.sum(-1, keepdims=True))

    @functools.cached_property
    def given(self) -> np.ndarray:
        """Which of `cells` have data for the whole batch."""
        return self._read_cells[self.cells]

    def line(self, evidence: Evidence) -> tuple[Array, Array]:
        """Return the terms' arguments where the unknown cells are zero, and their slopes."""
        values, ports = self._ports(evidence, slice(None))
        x, lead = self.group.factor.rules.argument(**ports), (len(evidence.states), -1, self.height)
        slopes = slopes_by(x, values, self.hidden)
        offset = np.broadcast_to(x.mean, (len(values[0]), self.height)).reshape(lead)
        slopes = np.broadcast_to(slopes, (len(values[0]), *slopes.shape[-2:]))
        return offset, slopes.reshape(*lead, slopes.shape[-1])

    def fitted(self, evidence: Evidence, cavities: Ahead) -> StandIns:
        """Return the stand-ins that have the terms' moments under some cavities."""
        batch, parts = len(evidence.states), []
        step = max(TERMS_AT_ONCE // (batch * self.height), 1)
        for start in range(0, self.group.count, step):
            some = slice(start, start + step)
            own = Ahead(*(x[:, some].reshape(-1, self.height) for x in cavities))
            found = self.group.factor.rules.stand_in(own, **self._ports(evidence, some)[1])
            parts.append([x.reshape(batch, -1, self.height) for x in found])
        whole = (np.concatenate(x, 1) for x in zip(*parts, strict=True))
        return StandIns._make([*whole, cavities.at, cavities.spread])

    def _ports(self, evidence: Evidence, instances: slice) -> tuple[list[Any], dict[str, Any]]:
        values, numbers = self._inputs(evidence._replace(point=evidence.readings), instances)
        ends = np.cumsum([0, *(values[column].shape[-1] for column in self.hidden)])
        known = np.tile(self.given[instances], (len(evidence.states), 1))
        for i, column in enumerate(self.hidden):
            values[column] = np.where(known[:, ends[i] : ends[i + 1]], values[column], 0.0)
        return values, self.group.ports(as_unknown(values, self.hidden), numbers, 1)

    def _require_rule(self, group: Group) -> None:
        if not group.factor.has.stand_in:
            raise ScheduleError(
                f"{group.origin(0)} is not linear, nor a count or a StudentT, so JointPropagation "
                "has no rule for it. Leave the schedule out."
            )


def _equations(group: Group, pattern: Pattern) -> GroupEquations:
    discrete = group.layout.discrete[group.sites[0]]
    if len(modes := group.sites[0, discrete & ~pattern.known[group.sites[0]]]):
        raise ScheduleError(
            f"{group.origin(0)} depends on {group.layout.name(modes[0])}, which is discrete and "
            "unknown, and JointPropagation holds one Gaussian. Leave the schedule out."
        )
    return (GroupEquations if group.linear else StandInEquations)(group, pattern)


class StandInPlan(TreePlan):
    """The plan for a `Replaced` problem."""

    equations = staticmethod(_equations)  # type: ignore[assignment]


class _Trees:
    """The tree for the `beliefs`, and that for the joint beliefs behind the `groups` of terms."""

    def __init__(self, problem: Problem) -> None:
        self.beliefs = Marginals.of(StandInPlan, problem)
        forest = self.beliefs.plan.forest
        self.groups = [x for x in (forest.sources if forest else ()) if type(x) is StandInEquations]
        # Many factors read the same sites, and need only one joint belief.
        asked = [np.unique(x.sites[:, x.hidden], False, True, axis=0) for x in self.groups]
        self.joints = self.beliefs.plan.asking([sites for sites, _ in asked])
        self.places = [places.ravel() for _, places in asked]


class Propagation(Binding):
    """The iterations for one problem, and then the beliefs that its stand-ins give."""

    def __init__(self, problem: Problem, iterations: int, tol: float) -> None:
        self._iterations, self._tol, self._problem = iterations, tol, with_outputs(problem)
        key = _Trees, pattern_key(self._problem)
        self._trees = problem.template.bound(key, lambda: _Trees(self._problem))
        batch, terms = int(np.prod(problem.batch_shape)), ("problem", "factor", "term")
        self._stand_ins = [
            Edge(
                f"stand-ins for {x.group}",
                StandIns(*[Spec((batch, x.group.count, x.height))] * 5),
                view=Arrays(functools.partial(_labelled, terms)),
            )
            for x in self._trees.groups
        ]
        view = Arrays(functools.partial(_labelled, terms[:1]))
        self._status = Edge("status", Status(*[Spec((batch,))] * 4), view=view)
        state, rule = (self._status, *self._stand_ins), functools.partial(in_numpy, self._advance)
        send = Send("solve, and match moments", rule, state, state)
        self.runner = repeated([send], self._status, self._done)

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace in which each term has been fitted with nothing else known."""
        self._problem = with_outputs(problem)
        evidence = self._evidence = Evidence.of(self._trees.beliefs.plan.layout, self._problem)
        zero = np.zeros(len(evidence.states))
        given: dict[Edge, Any] = {self._status: Status(zero, zero, zero + np.inf, zero + 1)}
        with np.errstate(all="ignore"):
            self._lines = [x.line(evidence) for x in self._trees.groups]
            for edge, x, line in zip(self._stand_ins, self._trees.groups, self._lines, strict=True):
                given[edge] = x.fitted(evidence, Ahead(*[np.zeros(line[0].shape)] * 5))
        return self.runner.workspace({ITERATION: self._iterations}, tree.apply(np.copy, given))

    def result(self, problem: Problem, workspace: Workspace) -> Posterior:
        """Return the beliefs, and warn unless they have settled."""
        status, *stand_ins = (workspace[x] for x in (self._status, *self._stand_ins))
        found = self._trees.beliefs.solve(self._replaced(tree.apply(np.copy, stand_ins)))
        found.problem, found.exact = self._problem, not stand_ins
        found.converged, found.iterations = bool(self._done(status).all()), int(status[0].max())
        found.residual = float(status.change.max())
        if self._tol and not found.converged:
            warn_unconverged(
                "JointPropagation",
                "The data may leave a flat prior improper, as when a regressor tells successes "
                "from failures. Give it a prior, or allow more iterations.",
            )
        return found

    def _done(self, status: Status) -> Array:
        return (status.matched > 1) & (status.change < self._tol)

    def _replaced(self, stand_ins: Sequence[StandIns]) -> Replaced:
        names = (x.group.identity(0) for x in self._trees.groups)
        return recast(Replaced, self._problem, stand_ins=dict(zip(names, stand_ins, strict=True)))

    def _advance(self, status: Status, *old: StandIns) -> tuple[Any, ...]:
        trees, change, moments = self._trees, np.zeros(len(status.rate)), []
        joints = both_passes(trees.joints, self._replaced(old), None)[1] if old else []
        for x, joint, places, (offset, slopes), own in zip(
            trees.groups, joints, trees.places, self._lines, old, strict=True
        ):
            unknown = np.where(x.given, 0.0, joint.mean[:, places])
            mean = offset + np.matvec(slopes, unknown)
            spread = np.vecdot(slopes @ joint.cov[:, places], slopes)
            spread = np.maximum(spread, 1e-20 * mean * mean + 1e-200)
            moved = np.maximum(abs(mean - own.mean), abs(np.sqrt(spread) - np.sqrt(own.spread)))
            moved = np.where(own.variance < np.inf, moved / np.sqrt(spread), 0.0)
            change = np.maximum(change, moved.max((1, 2)))
            moments.append((mean, spread))
        weighed = (change < WEIGHTS_SETTLED) | (status.iterations >= MOST_WEIGHTINGS)
        heavy = any(x.group.factor.heavy_tailed for x in trees.groups)
        matched = status.matched + ((status.matched > 0) | weighed | (not heavy))
        slow = (matched > 3) & (change > 0.9 * status.change)
        rate = np.where(slow, np.maximum(0.7 * status.rate, 0.2), status.rate)
        new: list[Any] = [Status(status.iterations + 1, matched, change / status.rate, rate)]
        for x, (mean, spread), own in zip(trees.groups, moments, old, strict=True):
            others = 1 / spread - 1 / own.variance
            others = np.where(others * spread > ALONE, others, 0.0)
            slope = np.where(others > 0, (mean - own.at) / own.variance, 0.0)
            matching = np.broadcast_to(matched[:, None, None], mean.shape)
            found = x.fitted(self._evidence, Ahead(mean, spread, slope, others, matching))
            new.append(_damped(own, found, rate[:, None, None]))
        going = ~self._done(status)  # a member's answer must not depend on the rest of its batch

        def chosen(a: Array, b: Array) -> Array:
            return np.where(going.reshape(-1, *[1] * (a.ndim - 1)), a, b)

        return tree.apply(chosen, tuple(new), (status, *old))


class _Explaining(Propagation):
    def result(self, problem: Problem, workspace: Workspace) -> Any:
        beliefs = super().result(problem, workspace)
        replaced = self._replaced([workspace[x] for x in self._stand_ins])
        best = self._trees.beliefs.best.solve(replaced)
        how = JointPropagation(self._iterations, self._tol)
        weight = np.asarray(best.log_weight)
        return Explanation(
            problem, best._codes, weight, beliefs.exact, how.infer, beliefs.converged
        )


def _damped(old: StandIns, new: StandIns, rate: Array) -> StandIns:
    """Return a weighted geometric mean of two stand-ins, as high as the new one at the belief."""
    variance = 1 / (rate / new.variance + (1 - rate) / old.variance)
    seen = variance < np.inf
    at = new.at + np.where(seen, (1 - rate) * variance / old.variance * (old.at - new.at), 0.0)
    excess = sum(
        sign * (np.log(v) + ((new.mean - x) ** 2 + new.spread) / v)
        for sign, x, v in ((0.5, at, variance), (-0.5, new.at, new.variance))
    )
    return StandIns(new.log_mass + np.where(seen, excess, 0.0), at, variance, *new[3:])


def _labelled(dims: tuple[str, ...], message: Any) -> "xr.Dataset":
    return dataset({name: (dims, np.array(x)) for name, x in message._asdict().items()})


@dataclass(frozen=True)
class JointPropagation(Schedule):
    """Expectation propagation for counts and heavy tails, with one Gaussian over all the reals.

    It is the default for regressions without time, since it keeps every correlation between the
    effects of groups and the coefficients that they share. All other factors must be linear.

    Parameters
    ----------
    iterations
        The most times that moments are matched.
    tol
        Stop once no belief moves by this many standard deviations. With zero every iteration is
        made.
    """

    iterations: int = 200
    tol: float = 1e-5

    smooths = True

    def __post_init__(self) -> None:
        require_count(self.iterations, "iterations", most=10**6)
        require_size(self.tol, "tol")

    def bind(self, problem: Problem) -> Binding[Posterior]:
        """Return the iterations, and the passes that find every belief at their end."""
        return Propagation(problem, int(self.iterations), self.tol)

    def bind_joint(self, problem: Problem, refs: Sequence[Ref]) -> Binding[Posterior]:
        """Return the same iterations: their posterior plans a tree for each joint belief."""
        return self.bind(problem)

    def bind_best(self, problem: Problem) -> Binding[Explanation]:
        """Return the same iterations, and the best states of any discrete part that lies apart."""
        return _Explaining(problem, int(self.iterations), self.tol)

    def sample(self, problem: Problem, n: int | None, seed: Any) -> "dict[str, xr.DataArray]":
        """Draw from the Gaussian."""
        return self.infer(problem).sample(n, seed)
