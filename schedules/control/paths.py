"""Path-integral control: the inputs that the optimal path distribution expects.

That distribution is the system's own, times ``exp(-cost / temperature)`` (Kappen 2005; Ueno,
Kawahara and Washio's Theorem 1). It is the posterior of a graph, so any schedule with joint
beliefs finds it.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.workspace import Workspace
from factorgraph.errors import ScheduleError, UnknownNameError
from factorgraph.expressions import Coefficient
from factorgraph.layout.sliced.messages import shape
from factorgraph.options import generator, require_size
from factorgraph.results.beliefs import Belief, labelled
from factorgraph.results.posterior import Posterior
from factorgraph.schedules import routing
from factorgraph.schedules.base import Binding, Schedule
from factorgraph.schedules.planning import policy as policies
from factorgraph.schedules.planning.base import Planner
from factorgraph.schedules.planning.bellman.families import StageNaming
from factorgraph.schedules.planning.bellman.rules import Decision
from factorgraph.schedules.planning.formulation import prior
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.planning.path_integral.graph import Unrolled
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    import xarray as xr

WEIGHTS = ("posterior", "prior")
#: A mode of the start that is less likely than this share of the likeliest is not planned for.
NEGLIGIBLE = 1e-9

Numbers = Mapping[Coefficient, np.ndarray]


@dataclass(frozen=True)
class PathIntegral(Planner["Paths"]):
    """The mean of the first input under the optimal path distribution.

    Conditioning on low cost is optimistic: it counts on noise and on modes to help. The start is
    taken as a point, at its mean in each mode, so that the costs cannot reweigh the present.

    Parameters
    ----------
    inference
        Any schedule that finds joint beliefs: by default `ForwardBackward`, and for costs that are
        far from quadratic, `Particles`.
    passive
        False draws the inputs from ``exp(-their own cost)``. True is the paper's equation 11: the
        paths have no input, its costs are left out, and the action is the projection of their noise
        on the directions that the input pushes in.
    weights
        Whether the action's means for each next mode are averaged by the modes' ``"posterior"``, as
        in the paper, or by their ``"prior"``, which does not count on a lucky mode.
    noise
        Multiplies the covariance of the system's own noise. Near zero, the optimism about it goes.
    temperature
        Divides every cost.
    """

    inference: Schedule = field(default_factory=routing.for_paths)
    passive: bool = False
    weights: Literal["posterior", "prior"] = "posterior"
    noise: float = 1.0
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.inference, Schedule) and self.inference.answers("joints")):
            raise ScheduleError(
                f"{self} needs joint beliefs from its inference. Pass schedules.ForwardBackward() "
                "or schedules.Particles()."
            )
        if self.weights not in WEIGHTS:
            raise UnknownNameError("weighting", self.weights, WEIGHTS)
        require_size(self.noise, "noise")
        require_size(self.temperature, "temperature", positive=True)

    def bind(self, problem: Problem) -> Any:
        """Return the passes over the graph of paths."""
        if not isinstance(problem, Task):
            return super().bind(problem)
        return self.bind_task(problem)

    def bind_task(self, task: Task) -> "PathIntegralBinding":
        """Return the passes for a task's horizon."""
        options = (task.stage, self.temperature, self.noise, self.passive)
        graph = task.template.bound(options, lambda: Unrolled(*options))
        return PathIntegralBinding(self, graph, task)


class _Query:
    """The joint belief about some references in a graph of paths, for one start after another."""

    def __init__(self, binding: Binding[Posterior], problem: Problem, refs: list[Ref]) -> None:
        self.binding, self.problem, self.refs = binding, problem, refs
        self._rerun = binding.rerunner()

    def started(self, start: Numbers, problem: Problem | None = None) -> Problem:
        """Return the usual problem, or another of its form, with the numbers of a start."""
        problem = problem or self.problem
        return replace(problem, numbers={**problem.numbers, **start})

    def belief(
        self, start: Numbers, problem: Problem | None = None, workspace: Workspace | None = None
    ) -> tuple[Belief, bool]:
        """Return the belief, which lasts until the next call, and whether it is exact.

        A `workspace` is one that has been run for this start already.
        """
        run, started = self.binding.run if problem else self._rerun, self.started(start, problem)
        posterior = self.binding.result(started, workspace or run(started, started.compiled))
        return posterior.joint(*self.refs), posterior.exact


class PathIntegralBinding(Binding["Paths"]):
    """The passes from the likeliest mode of the start. The result adds those from the others."""

    def __init__(self, how: PathIntegral, graph: Unrolled, task: Task) -> None:
        self.how, self.graph, self.stage, self._task = how, graph, task.stage, task
        problem = graph.problem(task)
        modes = [x.at(time=1) for x in graph.drawn if how.weights == "prior"]
        refs = [*modes, *(graph.decided[x].at(time=1) for x in self.stage.choices)]
        refs += [graph.action.at(time=1)] if graph.action else []
        if not how.inference.smooths:  # a filter's belief counts every cost only at the last step
            refs.append(graph.end.last)
        self._paths = _Query(how.inference.bind_joint(problem, refs), problem, refs)
        self._prior = None
        if modes:
            free = graph.first_stage_free(problem)
            self._prior = _Query(prior.bind_modes(free, modes), free, modes)
        self.runner = self._paths.binding.runner

    def load(self, problem: Any) -> Workspace:
        """Return the workspace for the likeliest mode of the start."""
        return self._paths.binding.load(self.started(problem))

    def solve(self, problem: Any, compiled: bool | None = None) -> "Paths":
        """Load, run and label."""
        self._reseed(problem)
        return super().solve(problem, compiled)

    def result(self, problem: Any, workspace: Workspace) -> "Paths":
        """Return the action, averaged over the modes of the start."""
        return Paths(problem, self.how, *self._decided(problem, workspace))

    def started(self, task: Task) -> Problem:
        """Return the problem whose paths leave from the likeliest mode of a task's start."""
        return self._paths.started(self._starts(task)[0][1], self._changed(task))

    def replanner(self) -> Callable[[Task], tuple[Decision, None]]:
        """Return what a controller calls at each step."""

        def replan(task: Task) -> tuple[Decision, None]:
            self._reseed(task)
            if self._prior and self.runner.compiled:  # so that no later step stops to compile it
                self._prior.binding.runner.hurry()
            return self._decided(task)[0], None

        return replan

    def _reseed(self, task: Task) -> None:
        if self.how.inference.stochastic:
            self._paths.binding.reseed(int(generator(task.seed).integers(2**62)))

    def _changed(self, task: Task) -> Problem | None:
        """Return a task's problem, or None if it is the bound one but for its start."""
        own = self._task
        assert task.start is not None
        same = task.numbers is own.numbers and task.values is own.values
        same &= own.start is None or own.start.history == task.start.history
        same &= task.now == own.now or task.timeless
        return None if same else self.graph.problem(task)

    def _starts(self, task: Task) -> list[tuple[float, Numbers]]:
        """Return the probability and the numbers of each mode of the start, likeliest first."""
        assert task.start is not None
        probs, means = task.start.belief.probs, task.start.belief.mean
        kept = map(tuple, np.argwhere(probs > NEGLIGIBLE * probs.max()))
        found = [(float(probs[modes]), self.graph.start(modes, means[modes])) for modes in kept]
        return sorted(found, key=lambda each: -each[0])

    def _decided(self, task: Task, workspace: Workspace | None = None) -> tuple[Decision, bool]:
        """Return the decision and whether it is exact, given any run from the likeliest mode."""
        problem, (inputs, choices, total, exact) = self._changed(task), (0.0, 0.0, 0.0, True)
        for i, (weight, start) in enumerate(self._starts(task)):
            belief, found_exactly = self._paths.belief(start, problem, None if i else workspace)
            probs = self._weights(belief, start, problem)
            mean = probs.ravel() @ belief.values.reshape(probs.size, -1) if self.stage.m else []
            inputs, choices = inputs + weight * np.array(mean), choices + weight * probs.sum(0)
            total, exact = total + weight, exact and found_exactly
        inputs = np.clip(inputs / total, *task.limits) if task.limits else inputs / total
        return Decision(inputs, np.argmax(choices), np.nan), exact

    def _weights(self, belief: Belief, start: Numbers, problem: Problem | None) -> np.ndarray:
        """Return the weights (modes, choices) of the inputs' means at the first step."""
        stage = self.stage
        probs: np.ndarray = np.ones(1)
        if belief.states:
            probs = belief.probs.values if stage.m else belief.values
        probs = probs.reshape(-1, math.prod(shape(stage.choices)))
        if self._prior is None:
            return probs
        free, mass = problem and self.graph.first_stage_free(problem), probs.sum(-1, keepdims=True)
        before = self._prior.belief(start, free)[0].values.reshape(-1, 1)
        # A mode that the costs rule out keeps its mean where the collapse did, but no choice.
        known = (mass > 0) | (not self.how.inference.stochastic)
        probs = np.where(mass > 0, probs / np.maximum(mass, 1e-300), 1 / probs.shape[-1])
        return probs * before * known / (before * known).sum()


@dataclass(frozen=True, repr=False)
class Paths:
    """The result of planning by `PathIntegral`.

    Attributes
    ----------
    exact
        Whether the path distribution was found exactly. It is not the risk-neutral optimum.
    """

    task: Task
    schedule: PathIntegral
    decision: Decision
    exact: bool
    converged = True

    @property
    def action(self) -> Any:
        """What to apply now, as `Policy.action` is. A discrete action is the most probable one."""
        return policies.action(self.task.stage, self.decision)

    @functools.cached_property
    def posterior(self) -> Posterior:
        """The path distribution from the likeliest mode of the start, as a `Posterior`.

        Its step t + 1 holds the state that the decision of step t leads to. Under a filter,
        each step's beliefs count only the costs up to it.
        """
        problem = self.schedule.bind_task(self.task).started(self.task)
        return self.schedule.inference.bind(problem).solve(problem, self.task.compiled)

    @functools.cached_property
    def path(self) -> Mapping[str, Any]:
        """The mean or the probabilities of each variable of the state, over the horizon."""
        stage, steps = self.task.stage, slice(self.task.horizon)
        beliefs = {
            x.name: self.posterior[x.name].part(TIME, steps)
            for x in (*stage.modes, *stage.reals)
            if x.lag == 0
        }
        return {k: x.probs if x.states else x.mean for k, x in beliefs.items()}

    @functools.cached_property
    def gain(self) -> "xr.DataArray":
        """The slope of the action in the real state at the start, (input, state)."""
        task, labels = self.task, StageNaming(self.task.stage)
        if self.schedule.inference.stochastic:
            raise ScheduleError("An action from random draws has no slope. Use ForwardBackward.")
        assert task.start is not None
        belief, columns = task.start.belief, []
        for unit in np.eye(task.stage.n):
            step = 1e-4 * (abs(belief.mean * unit).max() or abs(belief.mean).max() or 1.0)
            moved = (belief._replace(mean=belief.mean + h * unit) for h in (step, -step))
            tasks = (replace(task, start=task.start._replace(belief=each)) for each in moved)
            up, down = (self.schedule.bind(x).solve(x, x.compiled).decision.inputs for x in tasks)
            columns.append((up - down) / (2 * step))
        values = np.reshape(columns, (task.stage.n, task.stage.m)).T
        return labelled(values, (), task.axes, [labels.inputs, labels.state], "gain")

    def __repr__(self) -> str:
        return f"Paths over {self.task.horizon} steps, with action {self.action}"
