"""A stream's latest steps as a graph of their own, with one factor for all that came before."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Observed, Problem
from factorgraph.data.unread import unread
from factorgraph.engine.tree import Array
from factorgraph.errors import DataError, GraphError
from factorgraph.expressions import affine, coefficient
from factorgraph.factor import Factor
from factorgraph.layout.flat import Flat, Sites
from factorgraph.messages import rows
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.gaussian import OWN, Gaussian, cleared, stack
from factorgraph.schedules.gauss_newton.plan import TangentPlan
from factorgraph.schedules.junction.evidence import Evidence
from factorgraph.template import ROW, Template
from factorgraph.variables import TIME, Ref, Variable


class ArrivalRows(NamedTuple):
    """``matrix @ frontier = target``, with each `variance` one or zero, times a constant."""

    target: np.ndarray
    matrix: np.ndarray
    variance: np.ndarray
    log_scale: np.ndarray

    @classmethod
    def flat(cls, n: int) -> "ArrivalRows":
        """Return the one that says nothing."""
        return cls(np.zeros(n), np.zeros((n, n)), np.ones(n), np.zeros(()))


class ArrivalCost(Factor):
    """What the steps that have left a window say of its first ones: an `ArrivalRows`."""

    child = "out"
    linear = True

    def __init__(self, frontier: Sequence[Ref], size: int) -> None:
        target, matrix, variance, _ = ArrivalRows.flat(size)
        super().__init__(
            out=affine(target),
            matrix=coefficient(matrix, "the arrival cost"),
            variance=coefficient(variance, "the arrival cost"),
            **{f"arg{i}": affine(ref) for i, ref in enumerate(frontier)},
        )

    @property
    def scheduling(self) -> list[Ref]:
        """None: it is linear in all of the frontier together."""
        return []

    def forward(self, matrix: Array, variance: Array, **frontier: Gaussian) -> Gaussian:
        """``matrix @ frontier + noise``."""
        n = variance.shape[-1]
        noise = Gaussian.of(np.zeros(n), {OWN: variance[..., None] * np.eye(n)})
        return stack(list(frontier.values())).times(matrix) + noise


class Horizon:
    """The windows of one stream. A factor leaves them with the earliest step that it reads.

    Attributes
    ----------
    length
        The steps of a full window: those of the lag, and those that their factors reach back to.
    frontier, size
        What factors that have left share with those that remain, and its number of components.
    """

    def __init__(self, problem: Problem, lag: int) -> None:
        self.problem, template = problem, problem.template
        reach, shared = 1, dict[str, Variable]()
        for factor in template.factors:
            steps = _steps(factor)
            spread = max(steps, default=0) - min(steps, default=0)
            reach = max(reach, spread)
            for variable in (ref.variable for ref in factor.refs if steps):
                crosses = TIME not in variable.over or (
                    spread and len(template.refs[variable.name]) > 1
                )
                if variable.kind == "real" and crosses and variable.name not in template.outputs:
                    shared[variable.name] = variable
        self.length, self.frontier = lag + 1 + reach, list[Ref]()
        for variable in shared.values():
            sizes = [reach if dim == TIME else problem.sizes[dim] for dim in variable.over]
            places = itertools.product(*map(range, sizes))
            self.frontier += [
                variable.at(**dict(zip(variable.over, x, strict=True))) for x in places
            ]
        self.size = sum(ref.variable.size for ref in self.frontier)

    def steps(self, t: int) -> range:
        """Return the steps of the window that ends at one."""
        return range(max(t + 1 - self.length, 0), t + 1)

    def window(self, t: int, values: Mapping[str, np.ndarray], arrival: ArrivalRows) -> Problem:
        """Return the problem of the window that ends at step `t`, given its data."""
        whole, steps = self.problem, self.steps(t)
        template, numbers = self._template(steps), dict(whole.numbers)
        for _, which in whole.template.labelled:
            if TIME in which.values.dims:
                numbers[which] = whole.number(which).take(steps, which.values.dims.index(TIME))
        if steps.start and self.size:
            numbers |= zip(template.factors[-1].coefficients, arrival, strict=False)
        axes = whole.axes.replaced(TIME, len(steps), steps)
        blank = dict[str, Observed]()
        found = replace(
            whole, template=template, observed=blank, axes=axes, batch=(), numbers=numbers
        )
        values = dict(values)
        for name, variable in template.variables.items():
            if variable.kind == "input" and name in values:
                gaps = np.isnan(values[name])
                if (needed := gaps & ~unread(template, variable, found.sizes)).any():
                    place = dict(zip(variable.over, np.argwhere(needed)[0], strict=False))
                    when = f" at time {steps[place[TIME]]}" if TIME in place else ""
                    raise DataError(
                        f"Time {t} reads the input {name!r}{when}, which is missing. An input has "
                        "no distribution: give it to update(), or to observe() before the next."
                    )
                values[name] = np.where(gaps, 0.0, values[name])
        return found.with_values(values, ())

    def next_arrival(self, plan: TangentPlan, evidence: Evidence, old: ArrivalRows) -> ArrivalRows:
        """Integrate a window's first step out of the tangents of the factors that read it."""
        layout, known, point = plan.layout, plan.pattern.known_cells, evidence.point
        assert point is not None
        timed = layout.mask({v.name for v in layout.variables if TIME in v.over})
        first, log_scale = timed & (layout.steps == 0), float(old.log_scale)
        for group in Flat.of(evidence.problem).split(plan.pattern.known):
            leaving = np.flatnonzero(
                first[group.sites].any(1) | isinstance(group.factor, ArrivalCost)
            )
            if len(leaving) and plan.pattern.known[group.sites[0]].all():
                part = group.take(leaving)
                log_scale += part.log_table(*evidence.given(part, range(len(part.sizes)))).sum()
        found, cells = [], []
        for source in plan.tangents:
            stays = ~first[source.sites].any(1) & (not isinstance(source.group.factor, ArrivalCost))
            if len(leaving := np.flatnonzero(~stays)):
                found.append(source.about(evidence, np.zeros(1, bool), leaving))
                cells.append(source.cells[leaving])
        kept = self._cells(layout)
        gone = np.setdiff1d(np.concatenate([[], *map(np.ravel, cells)]).astype(int), kept)
        gone = gone[~known[gone]]
        # The first column is a spare, so that there is one to eliminate. Known cells go last.
        column = np.full(layout.cells, -1)
        column[[*gone, *kept]] = 1 + np.arange(n := len(gone) + len(kept))
        column[known] = -1
        values, exact = [np.eye(1, n + 2)[None].repeat(2, 0)], [np.zeros(1, int)]
        for each, own in zip(found, cells, strict=True):
            count, height = each.exact.shape[1:]
            block, both = np.zeros((2, count, height, n + 3)), np.concatenate(each[:2])
            at = np.column_stack([column[own], np.full(count, n + 1)])
            np.put_along_axis(block, at[None, :, None], both, -1)
            values.append(block[..., :-1].reshape(2, -1, n + 2))
            exact.append(each.exact.ravel())
            log_scale += (
                each.log_scale.sum() + (both[0, ..., -1] ** 2 * (each.exact == 0)).sum() / 2
            )
        matrices, scale = (
            np.concatenate(values, 1)[:, None],
            np.full((1, 1), log_scale - HALF_LOG_TWO_PI),
        )
        stacked = rows.Rows(matrices[0], matrices[1], np.concatenate(exact)[None], scale)
        message = rows.Rows(*(x[0] for x in rows.eliminate(1 + len(gone), (), stacked)[0]))
        matrix = cleared(message.values, rows.GATHERED * message.extent)[:, :-1]
        target, noisy = message.values[:, -1] + matrix @ point[0, kept], message.exact == 0
        return ArrivalRows(
            target, matrix, 1.0 * noisy, message.log_scale[0] + HALF_LOG_TWO_PI * noisy.sum()
        )

    def _cells(self, layout: Sites) -> np.ndarray:
        """Return the cells that will be the frontier of the next window."""
        later = [
            ref if ref.step is None else Ref(ref.variable, 0, ref.step + 1, ref.picks)
            for ref in self.frontier
        ]
        span = layout.span([], (), {})
        cells = [layout.cells_at(layout.locate(ref, span, None)[0]) for ref in later]
        return np.concatenate([np.zeros(0, int), *cells])

    def _template(self, steps: range) -> Template:
        whole, within = self.problem.template, {}
        for factor in whole.factors:
            pins = [ref.step for ref in factor.refs if ref.step is not None]
            if all(step in steps for step in pins):
                within[factor] = steps if TIME in factor.entries else steps.start if pins else 0

        def make() -> Template:
            factors = [
                _moved(factor, steps) if moves else factor for factor, moves in within.items()
            ]
            if steps.start and self.size:
                factors.append(ArrivalCost(self.frontier, self.size).resolved())
            return Template(whole.variables, tuple(factors), whole.parameters, ROW, whole.implied)

        return whole.bound((Horizon, *within.items(), steps.start > 0, self.size), make)


def _steps(factor: Factor) -> list[int]:
    """Return the steps that a factor reads, counted from any origin."""
    timed = [ref for ref in factor.refs if TIME in ref.variable.over]
    pins = [ref.step for ref in timed if ref.step is not None]
    selects = any(ref.step for which in factor.coefficients for ref in which.selectors)
    if pins and (TIME in factor.dims or selects):
        raise GraphError(
            f"{factor} reads a fixed step that a moving horizon leaves behind. Use a variable "
            "without over='time' for that value."
        )
    return pins or [-ref.delay for ref in timed] or [0] * (TIME in factor.dims)


def _moved(factor: Factor, steps: range) -> Factor:
    """Return a factor whose fixed steps, and indices along time, count from a window's start."""

    def change(atom: Any) -> Any:
        if not isinstance(atom, Ref):
            return atom
        picks = {
            dim: at
            if isinstance(at, int | Ref) or factor.index_dim(at) != TIME
            else at[steps.start : steps.stop]
            for dim, at in atom.picks.items()
        }
        step = None if atom.step is None else atom.step - steps.start
        return Ref(atom.variable, atom.delay, step, picks)

    found = factor.substituted(change)
    found.entries = {dim: len(steps) if dim == TIME else n for dim, n in factor.entries.items()}
    return found
