"""Junction trees as bindings: for beliefs, for the most probable states, and for draws."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from factorgraph.data.problem import Problem, missing
from factorgraph.engine.runner import Runner
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ImproperError, TooLargeError
from factorgraph.layout.flat import Flat, Question
from factorgraph.layout.flat.answers import by_variable
from factorgraph.results.explanation import Explanation
from factorgraph.schedules.base import Binding
from factorgraph.schedules.junction import results
from factorgraph.schedules.junction.barren import Pruned
from factorgraph.schedules.junction.evidence import Evidence, Pattern
from factorgraph.schedules.junction.gaussian import passes
from factorgraph.schedules.junction.plan import Loaded, TreePlan
from factorgraph.schedules.junction.posterior import TreePosterior
from factorgraph.schedules.junction.refusal import listed
from factorgraph.schedules.junction.results import FlatBeliefs
from factorgraph.schedules.junction.sampling import samples
from factorgraph.schedules.junction.sends import Sends

#: Planning takes about as long, for each site, as the kernel takes to visit this many entries.
PLANNING_ENTRIES = 30_000


def bind(problem: Problem) -> "Marginals | Pruned":
    """Return the junction tree for a problem's pattern of evidence, which the graph keeps."""

    def make() -> Marginals | Pruned:
        try:
            return _whole(problem)
        except TooLargeError as refusal:
            return Pruned(problem, _whole, refusal)

    return problem.template.bound(pattern_key(problem), make)


def _whole(problem: Problem) -> "Marginals":
    key = ("junction trees", *problem.sizes.items())
    return problem.template.bound(key, lambda: _Planner(Flat.of(problem))).bind(problem)


class _Planner:
    """Plans a graph's trees. On a small one, new patterns of evidence first share a single tree."""

    def __init__(self, flat: Flat) -> None:
        self.flat, self._small = flat, False

    def bind(self, problem: Problem) -> "Marginals":
        binding = Marginals.of(TreePlan, problem)
        if self._small and not problem.batch and self._general:
            binding.first_plan = self._general
        else:
            self._small = self._is_small(binding.plan)
        return binding

    @functools.cached_property
    def _general(self) -> TreePlan | None:
        """The tree that cuts nothing out, and so takes any evidence; None unless it is small."""
        free, cells = self.flat.sites.size > 1, np.zeros(0, bool)
        with contextlib.suppress(TooLargeError):
            plan = TreePlan(self.flat, Pattern(~free, free, cells, cells))
            return plan if self._is_small(plan) else None
        return None

    def _is_small(self, plan: TreePlan) -> bool:
        layout = self.flat.sites
        return not layout.any_real and plan.tree.work < PLANNING_ENTRIES * layout.count


def pattern_key(problem: Problem) -> tuple[Any, ...]:
    """Return what a plan depends on besides the graph: the sizes, and where the gaps are."""
    gaps = []
    for name, (batch, kind) in problem.observed.items():
        if kind != "none":
            absent, axes = missing(problem.values[name]), tuple(range(len(batch)))
            gaps.append((name, np.packbits([absent.any(axes), absent.all(axes)]).tobytes()))
    return "junction tree", problem.form, *problem.sizes.items(), frozenset(gaps)


class TreeBinding(Binding):
    """A plan that runs straight through. It becomes sends only to be printed or stepped."""

    by_max = False

    def __init__(self, planned: Callable[[], TreePlan], batch: Sequence[str]) -> None:
        self._planned, self.batch = planned, batch

    @functools.cached_property
    def plan(self) -> TreePlan:
        """The tree for this pattern of evidence."""
        return self._planned()

    @functools.cached_property
    def sends(self) -> Sends:
        """The same messages, as a program."""
        return Sends(self.plan, ", ".join(self.batch), self.by_max)

    @functools.cached_property
    def runner(self) -> Runner:  # type: ignore[override]
        """The runner of `sends`."""
        return self.sends.runner

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("sends", "runner")}

    def load(self, problem: Problem) -> Workspace:
        """Return a workspace that holds every factor's table or rows."""
        return self.sends.load(Evidence.of(self.plan.layout, problem))


class Marginals(TreeBinding):
    """Both passes, which give the evidence and the belief about every site."""

    #: A plan for the first run, so that a pattern of evidence that never recurs is never planned.
    first_plan: TreePlan | None = None

    @classmethod
    def of(cls, kind: type[TreePlan], problem: Problem) -> "Marginals":
        """Return the passes over a kind of plan, for a problem's pattern of evidence."""
        problem.require_inputs()
        flat = Flat.of(problem)
        return cls(functools.partial(kind, flat, Pattern.of(flat.sites, problem)), problem.batch)

    def solve(
        self, problem: Problem, compiled: bool | None = None, kind: Any = TreePosterior
    ) -> Any:
        """Run both passes, and return a `TreePosterior` of some kind."""
        plan, self.first_plan = self.first_plan or self.plan, None
        total, (found,), flat = both_passes(plan, problem, compiled)
        return kind(problem, self, plan, None if flat else total, found)

    def result(self, problem: Problem, workspace: Workspace) -> TreePosterior:
        """Return the posterior of a run that was stepped."""
        plan = self.plan
        loaded = self.sends.loaded(Evidence.of(plan.layout, problem), workspace)
        total, answers = self.sends.posteriors(workspace)
        total, answers = plan.require_possible(loaded, total), plan.tables.normalised(answers)
        if not plan.stable(loaded, answers):
            return self.solve(problem, problem.compiled)
        found = results.marginals(plan, loaded.evidence, answers, self.sends.beliefs(workspace))
        return TreePosterior(problem, self, plan, None if plan.flat_sites(loaded) else total, found)

    @functools.cached_property
    def best(self) -> "Best":
        """The binding that finds the most probable states on the same tree."""
        best = Best(self._planned, self.batch)
        best.plan = self.plan
        return best

    def joints(self, problem: Problem, questions: Sequence[Question]) -> list[Any]:
        """Return joint beliefs, from one tree in which the sites of each share a clique."""
        asked = [question.sites for question in questions]
        key = self, *((sites.shape, sites.tobytes()) for sites in asked)
        plan = problem.template.bound(key, lambda: self.plan.asking(asked))
        found = both_passes(plan, problem, problem.compiled)[1]
        return [each.belief(problem, *x) for each, x in zip(questions, found, strict=True)]

    def samples(self, problem: Problem, n: int | None, seed: Any) -> Any:
        """Return draws of every variable that the data leave unknown."""
        return samples(self.plan, problem, n, seed)


class Best(TreeBinding):
    """An inward pass that keeps the largest term of each sum, and a trace back through it."""

    by_max = True

    def solve(self, problem: Problem, compiled: bool | None = None) -> Explanation:
        """Return the most probable states."""
        plan, loads = self.plan, self.plan.loads(Evidence.of(self.plan.layout, problem), True)
        parts = [self._traced(x, plan.tables.inward(x.logs, True, compiled)) for x in loads]
        return self._explanation(problem, *map(np.concatenate, zip(*parts, strict=True)))

    def result(self, problem: Problem, workspace: Workspace) -> Explanation:
        """Return the most probable states of a run that was stepped."""
        loaded = self.sends.loaded(Evidence.of(self.plan.layout, problem), workspace)
        return self._explanation(problem, *self._traced(loaded, self.sends.inward(workspace)))

    def _traced(self, loaded: Loaded, inward: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = self.plan.require_possible(loaded, self.plan.tables.total(inward))
        if flat := self.plan.flat_sites(loaded):
            raise ImproperError(
                f"Nothing pins down {listed(self.plan.layout, set(flat))}, so every state has "
                "infinite weight. Give it a prior or more data."
            )
        states = loaded.evidence.states[None].copy()
        self.plan.tables.choose(inward, states)
        return states[0], total

    def _explanation(self, problem: Problem, states: np.ndarray, total: np.ndarray) -> Explanation:
        codes = by_variable(self.plan.layout, problem, states)
        weight = total.reshape(problem.batch_shape)
        return Explanation(problem, codes, weight, True, _posterior)


def _posterior(problem: Problem) -> Any:
    return bind(problem).solve(problem, problem.compiled)


def both_passes(
    plan: TreePlan, problem: Problem, compiled: bool | None
) -> tuple[np.ndarray, list[FlatBeliefs], list[int]]:
    """Return the log evidence, the beliefs that the plan is for, and any sites left flat."""
    totals, parts, flat = [], [], []
    for loaded in plan.loads(Evidence.of(plan.layout, problem)):
        total, answers = plan.tables.posteriors(loaded.logs, compiled)
        totals.append(plan.require_possible(loaded, total))
        answers = plan.tables.normalised(answers)
        run = plan, loaded.evidence, answers, plan.beliefs(loaded, answers)
        try:
            parts.append([results.marginals(*run)] if plan.asked is None else results.joints(*run))
        except passes.UnstableError:
            return both_passes(plan.two_way, problem, compiled)
        flat += plan.flat_sites(loaded)
    return np.concatenate(totals), [*map(results.joined, zip(*parts, strict=True))], flat
