"""Loopy propagation bound to a form of problem: from the data to a workspace, and back."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import inner_iterations, warn_unconverged
from factorgraph.layout.flat.answers import by_variable
from factorgraph.results.explanation import Explanation
from factorgraph.results.posterior import Posterior
from factorgraph.schedules.base import Binding
from factorgraph.schedules.loopy.acceleration import AcceleratedRun
from factorgraph.schedules.loopy.blocks import ITERATION
from factorgraph.schedules.loopy.factor_groups import SiteData
from factorgraph.schedules.loopy.families import ENTRY, ORIGIN, PROBLEM
from factorgraph.schedules.loopy.orders import Order
from factorgraph.schedules.loopy.results import decoding
from factorgraph.schedules.loopy.results.posterior import LoopyPosterior, Termination, check
from factorgraph.schedules.loopy.results.state import NetworkState, constant_messages
from factorgraph.schedules.loopy.rules.gaussians import Equations, Linear, Real
from factorgraph.schedules.loopy.rules.matching import Projected
from factorgraph.schedules.loopy.rules.tables import Tables

if TYPE_CHECKING:
    import xarray as xr

    from factorgraph.schedules.loopy.schedules import Loopy
    from factorgraph.stepping.cursor import Cursor

#: Messages that move less than this have converged, where no other tolerance is set.
TOLERANCE = 1e-9
#: How far a message may put a state behind, in nats, beyond the range of all tables together.
MOST_NATS_BEHIND = 1e6
#: Most runs end within this many iterations, so whether to compile is first decided on those.
FIRST_ITERATIONS = 50
#: The rule for a factor of more reals than this takes as long to compile as to run so many times.
WIDE, FEW_VISITS = 16, 1000
#: A factor that is this many nats below its peak at the origin is far from it.
FAR = 1e5
#: How many standard deviations off a run starts, to see whether it forgets its start.
DISTANT_START = 1e5


class LoopyBinding(Binding):
    """An order of messages, and the options to run it with."""

    def __init__(self, schedule: "Loopy", order: Order) -> None:
        self.schedule, self.order, self.network = schedule, order, order.network
        self.runner = order.runner

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace whose beliefs hold the evidence and the messages that never change."""
        workspace, far = self._load(SiteData(problem, self.network.layout))
        # A mode's weight is a difference of squared means. Far from zero that loses its digits, so
        # one sweep each way finds the path roughly, and the run proper is measured from there.
        if far:
            workspace.spans[self.order.loop] = range(2)
            self.runner.run(workspace, problem.compiled)
            origin = np.nan_to_num(self._read(problem, workspace).state.means())
            workspace, _ = self._load(SiteData(problem, self.network.layout, origin))
        return workspace

    def _load(self, data: SiteData) -> tuple[Workspace, bool]:
        """Return a workspace, and whether it needs a better origin."""
        order, shared, network = self.order, self.order.shared, self.network
        beliefs, given, floor = network.evidence(data), dict(order.given), -MOST_NATS_BEHIND
        numbers = {blocks.rule_group: blocks.rule_group.numbers(data) for blocks in order.blocks}
        for rule_group in network.constant:
            messages, numbers[rule_group] = constant_messages(rule_group, data)
            rule_group.multiply(beliefs, messages)
        for rule_group, own in numbers.items():
            floor += own.depth.min() * rule_group.count if isinstance(own, Tables) else 0.0
        for blocks in order.blocks:
            given |= blocks.load(numbers[blocks.rule_group])
        options = self.schedule
        given |= {shared.damping: options.damping, shared.tol: options.tol, shared.floor: floor}
        given[shared.beliefs] = beliefs if shared.batch else beliefs[0]
        sizes = {PROBLEM: data.count, ITERATION: options.iterations, ENTRY: beliefs.shape[1]}
        workspace = self.runner.workspace(order.sizes | sizes, given)
        workspace.arrays.setdefault(shared.beliefs, [given[shared.beliefs]])
        if data.origin is None:
            return workspace, False
        workspace.arrays[ORIGIN] = [data.origin]
        linear = (own.rows for own in numbers.values() if isinstance(own, Equations))
        return workspace, any(rows.log_value().min() < -FAR for rows in linear)

    def solve(self, problem: Problem, compiled: bool | None = None) -> Any:
        """Load, run and label."""
        run = self._run(problem, self.load(problem), compiled)
        # Flat messages around a loop stay flat, even where the loop as a whole pins its variables.
        # If it does, proper messages lead to the same means wherever they start.
        if self._may_be_stuck(run.state):
            starts = (self._seeded(problem, spread) for spread in (0.0, DISTANT_START))
            near, far = (self._run(problem, start, compiled, plain=True) for start in starts)
            run = near if near.state.agrees(far.state) else run
        return self._labelled(run)

    def result(self, problem: Problem, workspace: Workspace) -> Any:
        """Return the posterior, or for max-product the explanation."""
        return self._labelled(self._read(problem, workspace))

    def message_between(
        self, cursor: "Cursor", sender: Any, receiver: Any, position: Mapping[str, int]
    ) -> "xr.Dataset":
        """Return a message as the beliefs now hold it: damped, and flat until it is first sent."""
        from factorgraph.schedules.loopy import inspection
        from factorgraph.schedules.loopy.edges import EdgeIndex

        problem = cursor.problem
        index = problem.template.bound(
            (EdgeIndex, self.network), lambda: EdgeIndex(self.network, problem)
        )
        member, place = inspection.split(problem, position)
        state = self._read(problem, cursor.workspace).state
        return inspection.between(state, index, *index.one(sender, receiver, place), member)

    def _run(
        self, problem: Problem, workspace: Workspace, compiled: bool | None, plain: bool = False
    ) -> Termination:
        """Iterate. Gaussians that settle slowly are accelerated, unless the run is `plain`."""
        order, layout, options = self.order, self.network.layout, self.schedule
        whole = range(options.iterations)

        def advance(span: range) -> None:
            workspace.spans[order.loop] = span
            ahead = len(whole[span.start :] if span.start else span)
            slow = compiled is None and self._compiles_too_slowly(problem, ahead)
            self.runner.run(workspace, False if slow else compiled)

        def means() -> np.ndarray:
            return self._read(problem, workspace).state.means()

        if not order.blocks:
            return self._read(problem, workspace)
        if options.tol and layout.size.any() and not layout.conditional and not plain:
            AcceleratedRun(order, workspace, advance, means).run(len(whole), options.tol)
        else:
            advance(first := whole if problem.batch else whole[:FIRST_ITERATIONS])
            if first != whole and not workspace[order.shared.settled]:
                advance(whole[len(first) :])
        return self._read(problem, workspace)

    def _read(self, problem: Problem, workspace: Workspace) -> Termination:
        shared = self.order.shared
        data = SiteData(problem, self.network.layout, *workspace.arrays.get(ORIGIN, []))
        held = {b.rule_group: b.messages(workspace[b.held]).copy() for b in self.order.blocks}
        beliefs = workspace[shared.beliefs].reshape(data.count, -1).copy()
        progress = (
            workspace[edge].ravel() if held else np.zeros(data.count)
            for edge in (shared.iterations, shared.change, shared.skipped, shared.restricted)
        )
        masses = {}
        for blocks in self.order.weighed:
            logs = workspace[blocks.log_mass].reshape(data.count, -1)[:, : blocks.rule_group.count]
            if not np.isnan(logs).any():
                masses[blocks.rule_group] = logs.copy()
        return Termination(NetworkState(self.network, data, beliefs, held, masses), *progress)

    def _may_be_stuck(self, state: NetworkState) -> bool:
        network = self.network
        if not state.reals or network.matches:
            return False
        return bool(state.improper[0, state.degree > 1].any()) and not network.exact

    def _seeded(self, problem: Problem, spread: float) -> Workspace:
        """Return a workspace in which every linear factor has sent a proper message."""
        workspace, rng = self.load(problem), np.random.default_rng(0)
        data, beliefs = SiteData(problem, self.network.layout), workspace[self.order.shared.beliefs]
        for blocks in self.order.blocks:
            if isinstance(rule := (rule_group := blocks.rule_group).rule, Linear):
                scores = spread * rng.standard_normal((rule.size, data.count, rule_group.count))
                messages = rule.guess(rule_group.numbers(data), scores)
                blocks.hold(workspace[blocks.held], messages)
                rule_group.multiply(beliefs, messages)
        return workspace

    def _labelled(self, run: Termination) -> Any:
        if run.restricted.any():
            run = _unrestricted(run)
        change = run.change.max()
        converged = bool(change < (self.schedule.tol or TOLERANCE) and not run.skipped.any())
        exact = bool(converged and change < TOLERANCE and self.network.exact)
        check(run.state, converged)
        if self.network.by_max:
            with inner_iterations():
                found: Any = explanation(run.state, self.schedule.infer, exact, converged)
        else:
            found = LoopyPosterior(run, exact, converged)
        if self.schedule.tol and not found.converged:
            warn_unconverged(type(self.schedule).__name__, _cure(run, converged))
        return found

    def _compiles_too_slowly(self, problem: Problem, iterations: int) -> bool:
        rules = [group.rule for group in self.network.changing if isinstance(group.rule, Real)]
        visits = sum(blocks.count for blocks in self.order.blocks) * iterations
        wide = any(len(rule.ports) > WIDE for rule in rules)
        return wide and visits * math.prod(problem.batch_shape) < FEW_VISITS


def explanation(
    state: NetworkState, infer: Callable[[Problem], Posterior], exact: bool, converged: bool
) -> Explanation:
    """Return the states that max-product beliefs point to. `infer` finds the reals given those."""
    problem, layout = state.data.problem, state.layout
    with np.errstate(all="ignore"):
        states, log_weight = decoding.decode(state)
    states = np.append(states, np.zeros((len(states), 1), int), 1)[:, layout.of]
    codes = by_variable(layout.sites, problem, states)
    possible = bool(np.isfinite(log_weight).all())
    if layout.size.any() and possible:
        given = infer(problem.with_values(codes, problem.batch))
        log_weight = np.asarray(given.log_evidence)
        exact, converged = exact and given.exact, converged and given.converged
    log_weight = log_weight.reshape(problem.batch_shape)
    return Explanation(
        problem, codes, log_weight, exact and possible, infer, converged and possible
    )


def _unrestricted(run: Termination) -> Termination:
    """Measure how far the true messages would move from those that a restricted run ended with."""
    state, moved = run.state, np.zeros(run.state.data.count)
    for rule_group in state.network.changing:
        if isinstance(rule_group.rule, Projected):
            with np.errstate(all="ignore"):
                found = rule_group.rule.propose(*state.arguments(rule_group))
            change = np.where(found.valid, found.change.max(0), 0.0)
            moved = np.maximum(moved, change.reshape(len(moved), -1).max(1))
    return run._replace(change=np.maximum(run.change, np.where(run.restricted, moved, 0.0)))


def _cure(run: Termination, settled: bool) -> str:
    if settled:
        return "Its messages settled, but the most probable states did not. Use schedules.Exact()."
    if run.restricted.any() and run.state.network.matches:
        return (
            "No Gaussian beliefs agree with all the factors, as when the posterior has several "
            "humps, so variances are likely too small. Use schedules.Exact() where it fits, a "
            "narrower prior, or over time schedules.Particles."
        )
    if run.skipped.any():
        return (
            "Some messages diverge, or still wait for a proper belief. Allow more iterations, give "
            "each variable a prior, or use schedules.Exact()."
        )
    return (
        f"After {run.iterations.max():,} iterations a message still moves by "
        f"{run.change.max():.2g}. Allow more iterations or more damping, or use schedules.Exact()."
    )
