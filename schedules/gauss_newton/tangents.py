"""Factors as rows of equations in the deviations from a point."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from factorgraph.engine.linalg import join
from factorgraph.engine.program import Edge, Map, Program, Send
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Array, Spec, kind
from factorgraph.errors import FactorGraphError, MissingRuleError, ScheduleError
from factorgraph.layout.flat import Group
from factorgraph.layout.flat.linear import Residual
from factorgraph.messages.gaussian import OWN, Gaussian, gaussian
from factorgraph.messages.nonlinear.angles import wrapped
from factorgraph.messages.rows import Rows
from factorgraph.schedules.junction.evidence import Evidence, Pattern
from factorgraph.schedules.junction.gaussian.equations import GroupEquations, whitened

#: A robust term that curves the wrong way keeps this share of its weight, to carry its slope.
LEAST_CURVATURE = 1e-6
#: Up to this many evaluations of a factor take NumPy less time than a compile.
FEW_EVALUATIONS = 200
#: A search linearises each factor at least this often.
FEWEST_POINTS = 3
INSTANCE = "instance"
Instances = slice | np.ndarray


class Tangents(GroupEquations):
    """The equations of a group of factors about `Evidence.point`, in its hidden columns.

    Attributes
    ----------
    hidden
        The group's columns that hold unknown reals.
    child
        The one of those that the factors are the distribution of, if any is.
    """

    def __init__(self, group: Group, pattern: Pattern) -> None:
        super().__init__(group, pattern)
        if self.modes.size:
            raise ScheduleError(
                f"{group.origin(0)} depends on {group.layout.name(self.modes[0, 0])}, which is "
                "discrete and unknown. GaussNewton moves only real variables: give data for it, or "
                "use schedules.ForwardBackward() or schedules.Particles()."
            )
        self.hidden = np.flatnonzero(~pattern.known[group.sites[0]]).tolist()
        self.child = group.child if group.child in self.hidden else None
        self.varies, self._all_cells = True, self.cells
        own = np.repeat(~pattern.known[self.reals[0]], group.layout.size[self.reals[0]])
        self._kept = np.flatnonzero([*own, True])  # the right-hand side is the last
        self.cells = self.cells[:, own]
        if not group.linear:
            self.height = group.factor.ports[group.factor.child or ""].size or 1

    def rows(self, evidence: Evidence, shared: bool) -> Rows:
        """Return the rows of Laplace's approximation, whose mean is the point."""
        rows = self.about(evidence, np.ones(len(evidence.states), bool))
        rows.values[..., -1] = rows.extent[..., -1] = 0.0
        return rows

    def about(
        self,
        evidence: Evidence,
        near: np.ndarray,
        instances: Instances = slice(None),
        faults: list[FactorGraphError] | None = None,
    ) -> Rows:
        """Return some instances' rows: (batch, instances, ...). `log_scale` is the log density.

        Members that are `near` their mode get the curvature of robust terms, and the rest their
        weights. A function that is not finite raises, unless there is a list for such `faults`.
        """
        assert evidence.point is not None
        with np.errstate(all="ignore"):
            if self.group.linear:
                rows = self._shifted(evidence, instances)
            elif self.group.factor.has.second_order:
                rows = self._by_terms(evidence, instances, near)
            else:
                rows = self._by_tangent(evidence, instances, faults)
        return (
            rows._replace(exact=rows.exact.astype(bool) * self._order[instances])
            if rows.exact.any()
            else rows
        )

    def _require_rule(self, group: Group) -> None:
        if not (group.factor.linear or group.factor.has.tangent or group.factor.has.second_order):
            raise MissingRuleError(
                f"{group.origin(0)} is not Gaussian noise on a function, so GaussNewton cannot "
                "linearise it. Write it as a Nonlinear, or leave the schedule out."
            )

    def _shifted(self, evidence: Evidence, instances: Instances) -> Rows:
        assert evidence.point is not None
        values, extent, exact, log_scale = (x[:, instances] for x in self._about_zero(evidence))
        at = evidence.point.take(self._all_cells[instances], 1)
        at[np.isnan(at)] = 0.0
        right = values[..., -1] - np.matvec(values[..., :-1], at)
        size = extent[..., -1] + np.matvec(extent[..., :-1], abs(at))
        values, extent, exact = (
            x.repeat(len(at) // len(x), 0)
            for x in (values.take(self._kept, -1), extent.take(self._kept, -1), exact)
        )
        values[..., -1], extent[..., -1] = right, size
        return _weighed(Rows(values, extent, exact, log_scale))

    def _inputs(self, evidence: Evidence, instances: Instances) -> tuple[list[Any], list[Any]]:
        """Return each column's values and each coefficient, with the batch's instances in turn."""
        assert evidence.point is not None
        group, batch = self.group, len(evidence.states)
        values = [
            np.take(evidence.states if discrete else evidence.point, places[instances], 1)
            for discrete, places in zip(group.discrete, self._places, strict=True)
        ]
        numbers = [
            x if len(x) == 1 else np.concatenate([x[instances]] * batch)
            for x in group.numbers(evidence.problem)
        ]
        return [x.reshape(-1, *x.shape[2:]) for x in values], numbers

    @functools.cached_property
    def _places(self) -> list[np.ndarray]:
        columns = zip(self.group.sites.T, self.group.discrete, strict=True)
        return [
            sites if discrete else self.group.layout.cells_at(sites) for sites, discrete in columns
        ]

    def _by_terms(self, evidence: Evidence, instances: Instances, near: np.ndarray) -> Rows:
        values, numbers = self._inputs(evidence, instances)
        ports = self.group.ports(as_unknown(values, self.hidden), numbers, 1)
        x, log, slope, weight, curvature = self.group.factor.rules.second_order(**ports)
        bent = np.maximum(curvature, LEAST_CURVATURE * weight)
        root = np.sqrt(np.where(near.repeat(len(values[0]) // len(near))[:, None], bent, weight))
        matrix = root[..., None] * slopes_by(x, values, self.hidden)
        right = np.where(root > 0, slope / root, 0.0)
        extent = abs(right) + root * x.extent.mean
        rows = Rows(
            join([matrix, right[..., None]], -1, 2),
            join([abs(matrix), extent[..., None]], -1, 2),
            np.zeros(right.shape, bool),
            log.sum(-1, keepdims=True),
        )
        return _by_member(rows, len(near))

    def _by_tangent(
        self, evidence: Evidence, instances: Instances, faults: list[FactorGraphError] | None
    ) -> Rows:
        group, (values, numbers) = self.group, self._inputs(evidence, instances)
        shared = tuple(len(x) == 1 for x in group.numbers(evidence.problem))
        key = _TangentLoop, group.factor, tuple(group.columns.values()), *self.hidden, shared
        loop = evidence.problem.template.bound(
            key, lambda: _TangentLoop(self, values, numbers, shared)
        )
        rows = loop.run(values, numbers, evidence.problem.compiled, faults)
        return _by_member(rows, len(evidence.states))


class _TangentLoop:
    """A loop over the instances of a group, which compiles with the user's function."""

    def __init__(
        self,
        of: Tangents,
        values: Sequence[Array],
        numbers: Sequence[Array],
        shared: Sequence[bool],
    ) -> None:
        self._evaluations, along = 0, (INSTANCE,)
        self._least, self._effort = FEWEST_POINTS * of.group.count, of.group.factor.effort
        self._values = [Edge("value", Spec(x.shape[1:], kind(x.dtype)), along) for x in values]
        self._numbers = [
            Edge("coefficient", Spec(x.shape[1:]), () if one else along)
            for x, one in zip(numbers, shared, strict=True)
        ]
        matrix: Any = Spec((of.height, of.cells.shape[1] + 1))
        like = Rows(matrix, matrix, Spec((of.height,), bool), Spec((1,)))  # type: ignore[arg-type]
        self._rows = Edge("rows", like, along)
        rule = functools.partial(_tangent, of.group, of.hidden)
        inputs = [self._values, self._numbers]
        send = Send("linearise", rule, inputs, self._rows, source=of.group.factor)
        self._runner = Runner(Program([Map(INSTANCE, [send])]))

    def run(
        self,
        values: Sequence[Array],
        numbers: Sequence[Array],
        compiled: bool | None,
        faults: list[FactorGraphError] | None,
    ) -> Rows:
        given = dict(zip(self._values, values, strict=True))
        given |= {e: x if e.dims else x[0] for e, x in zip(self._numbers, numbers, strict=True)}
        workspace = self._runner.workspace({INSTANCE: len(values[0])}, given)
        workspace.faults = faults
        self._evaluations += len(values[0])
        if compiled is None:
            if max(self._evaluations, self._least) * self._effort > FEW_EVALUATIONS:
                self._runner.hurry()
            else:
                compiled = False
        self._runner.run(workspace, compiled)
        rows: Rows = workspace[self._rows]
        return rows


def _tangent(
    group: Group, hidden: Sequence[int], values: list[Array], numbers: list[Array]
) -> Rows:
    """Return the rows of one instance: the tangent's prediction of the child, less the child."""
    factor, ports = group.factor, group.ports(as_unknown(values, hidden), numbers, 0)
    child = ports.pop(factor.child or "")
    miss = gaussian(factor.rules.tangent(**ports) - child)
    offset = miss.mean if factor.periods is None else wrapped(miss.mean, factor.periods)
    slopes, root = slopes_by(miss, values, hidden), miss.roots.get(OWN, np.zeros((1, miss.size)))
    rows = whitened(Residual(slopes, offset, root))
    at = join([*(abs(values[c]) for c in hidden), np.ones(1)], -1)
    # The prediction is about as large as the child, and loses as many digits.
    size = np.matvec(rows.extent, at) + abs(gaussian(child).mean) / np.where(
        rows.exact, 1.0, np.sqrt((root * root).sum(-2))
    )
    return _weighed(rows._replace(extent=join([rows.extent[..., :-1], size[..., None]], -1, 2)))


def as_unknown(values: Sequence[Array], hidden: Sequence[int]) -> list[Any]:
    """Return the columns' values, with a source of unit slope in each hidden one."""
    return [
        Gaussian.of(x, {c: np.eye(x.shape[-1])}) if c in hidden else x for c, x in enumerate(values)
    ]


def slopes_by(x: Gaussian, values: Sequence[Array], hidden: Sequence[int]) -> Array:
    """Return the slopes of a vector by the columns that `as_unknown` gave sources."""
    return join([x.roots.get(c, np.zeros((values[c].shape[-1], x.size))) for c in hidden], -2, 2).mT


def _weighed(rows: Rows) -> Rows:
    """Return rows whose `log_scale` has gained the log density of their right-hand sides."""
    right = np.where(rows.exact, 0.0, rows.values[..., -1])
    return rows._replace(log_scale=rows.log_scale - 0.5 * (right * right).sum(-1, keepdims=True))


def _by_member(rows: Rows, batch: int) -> Rows:
    return Rows(*(x.reshape(batch, -1, *x.shape[1:]) for x in rows))
