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
from factorgraph.layout.sliced.messages import shape
from factorgraph.options import generator, require_size
from factorgraph.results.beliefs import labelled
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
from factorgraph.variables import TIME

if TYPE_CHECKING:
    import xarray as xr

WEIGHTS = ("posterior", "prior")
#: A mode of the start that is less likely than this share of the likeliest is not planned for.
NEGLIGIBLE = 1e-9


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


class PathIntegralBinding(Binding["Paths"]):
    """The passes from the likeliest mode of the start. The result adds those from the others."""

    def __init__(self, how: PathIntegral, graph: Unrolled, task: Task) -> None:
        self.how, self.graph, self.stage = how, graph, task.stage
        self._task, self._problem = task, graph.problem(task)
        self._modes = [x.at(time=1) for x in graph.drawn if how.weights == "prior"]
        self._refs = [*self._modes, *(graph.decided[x].at(time=1) for x in self.stage.choices)]
        self._refs += [graph.action.at(time=1)] if graph.action else []
        if not how.inference.smooths:  # a filter's belief counts every cost only at the last step
            self._refs.append(graph.end.last)
        self._inner = how.inference.bind_joint(self._problem, self._refs)
        self.runner = self._inner.runner

    def load(self, problem: Any) -> Workspace:
        """Return the workspace for the likeliest mode of the start."""
        return self._inner.load(self.started(problem, _likeliest_first(problem)[0]))

    def solve(self, problem: Any, compiled: bool | None = None) -> "Paths":
        """Load, run and label."""
        if self.how.inference.stochastic:
            self._inner.reseed(int(generator(problem.seed).integers(2**62)))
        return super().solve(problem, compiled)

    def result(self, problem: Any, workspace: Workspace) -> "Paths":
        """Return the action, averaged over the modes of the start."""
        inputs, choices, total, exact = 0.0, 0.0, 0.0, True
        for i, modes in enumerate(_likeliest_first(problem)):
            started, weight = self.started(problem, modes), problem.start.belief.probs[modes]
            if i:
                posterior = self._inner.solve(started, problem.compiled)
            else:
                posterior = self._inner.result(started, workspace)
            mean, probs = self._first_decision(started, posterior)
            inputs, choices = inputs + weight * mean, choices + weight * probs
            total += weight
            exact &= posterior.exact
        inputs = np.clip(inputs / total, *problem.limits) if problem.limits else inputs / total
        return Paths(problem, self.how, Decision(inputs, np.argmax(choices), np.nan), exact)

    def started(self, task: Task, modes: tuple[int, ...]) -> Problem:
        """Return the problem whose paths leave from one mode of a task's start."""
        assert task.start is not None
        own = self._task
        same = task.numbers is own.numbers and task.values is own.values
        same &= own.start is None or own.start.history == task.start.history
        same &= task.now == own.now or task.timeless
        problem = self._problem if same else self.graph.problem(task)
        start = self.graph.start(modes, task.start.belief.mean[modes])
        return replace(problem, numbers={**problem.numbers, **start})

    def replanner(self) -> Callable[[Task], tuple[Decision, None]]:
        """Return what a controller calls at each step."""
        return lambda task: (self.solve(task, task.compiled).decision, None)

    def _first_decision(
        self, problem: Problem, posterior: Posterior
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the inputs' mean and the joint choice's probabilities."""
        stage, belief = self.stage, posterior.joint(*self._refs)
        probs = np.ones(1) if not belief.states else np.asarray(belief.probs if stage.m else belief)
        probs = probs.reshape(-1, math.prod(shape(stage.choices)))
        if self._modes:
            free, mass = self.graph.first_stage_free(problem), probs.sum(-1, keepdims=True)
            before = prior.probabilities(free, self._modes).reshape(-1, 1)
            # A mode that the costs rule out keeps its mean where the collapse did, but no choice.
            known = (mass > 0) | (not self.how.inference.stochastic)
            probs = np.where(mass > 0, probs / np.maximum(mass, 1e-300), 1 / probs.shape[-1])
            probs = probs * before * known / (before * known).sum()
        means = belief.values.reshape(-1, stage.m) if stage.m else np.zeros((probs.size, 0))
        return probs.ravel() @ means, probs.sum(0)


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
        binding = self.schedule.bind_task(self.task)
        problem = binding.started(self.task, _likeliest_first(self.task)[0])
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


def _likeliest_first(task: Task) -> list[tuple[int, ...]]:
    assert task.start is not None
    probs = task.start.belief.probs
    kept = [modes for modes in np.ndindex(probs.shape) if probs[modes] > NEGLIGIBLE * probs.max()]
    return sorted(kept, key=lambda modes: -probs[modes])
