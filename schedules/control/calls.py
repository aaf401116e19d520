"""The calls that plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from factorgraph.errors import DataError
from factorgraph.graph import Graph
from factorgraph.schedules import routing
from factorgraph.schedules.debugging.run import Run
from factorgraph.schedules.planning.base import Plan, Planner
from factorgraph.schedules.planning.dynamic_programming import BellmanBinding
from factorgraph.schedules.planning.formulation import initial_state, prior, sensors
from factorgraph.schedules.planning.formulation.problem import Task
from factorgraph.schedules.streaming.base import Stream


def plan(
    graph: Graph,
    inputs: Any,
    horizon: float,
    start: Any = None,
    schedule: Planner[Plan] | None = None,
    *,
    limits: Any = None,
    measured: Any = None,
    data: Any = None,
    guess: Any = None,
    discount: float = 1.0,
    now: int | None = None,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    seed: Any = 0,
    compiled: bool | None = None,
) -> Plan:
    """Return the policy that minimises the expected sum of the graph's costs.

    Parameters
    ----------
    graph
        A graph over time, with `Cost` nodes.
    inputs
        The variable to decide, real or discrete, or a list of them.
    horizon
        The number of steps, the present one included. With ``np.inf`` the law is the steady one,
        and has no axis of time.
    start
        The present: a posterior (its last step), a stream's beliefs, one belief, the state's value,
        or a dict of values or beliefs by name, such as ``{"x": x0, "s": "grip", "u.prev": 0.0}``.
        By default the graph's own prior.
    schedule
        By default `DynamicProgramming` where that is exact, and `Iterated` otherwise. Where
        modes are hidden, `PointBased` or `DualControl` chooses the first action.
    limits
        The largest size of each real input, or a tuple (lower, upper), or a dict of either by name.
    measured
        The variable that will be read at each step, or a list. By default those that no other
        depends on; if there are none, the state itself.
    data
        Whatever is known in advance, such as a reference or other inputs, over the horizon.
    guess
        Inputs for an iterated plan to start from, such as ``earlier.path["u"][1:]``.
    discount
        The cost of step t is multiplied by ``discount**t``.
    now
        The entry of the data, and of arrays with an axis of time, at which the plan begins. They
        may then be of any length, and hold their last entry.
    seed
        For random restarts and particles: anything that `numpy.random.default_rng` takes.
    sizes, parameters, compiled
        As for `infer`.

    Returns
    -------
    Policy
        Or under `PathIntegral`, its `Paths`.

    Examples
    --------
    >>> from factorgraph.nodes import Cost, Normal
    >>> g = Graph()
    >>> x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
    >>> _ = g.add(Normal(x, x.prev + u.prev, cov=9.0), Cost(x), Cost(u))
    >>> plan(g, u, horizon=2, start=4.0).action.round(6)
    array([-2.])
    """
    task = Task.pose(
        graph, inputs, horizon, data, sizes, parameters, now, discount, limits, compiled, measured
    )
    schedule, task = _ready(task, schedule, start, guess, seed)
    return schedule.bind(task).solve(task, compiled)


def start_plan(
    graph: Graph,
    inputs: Any,
    horizon: float,
    start: Any = None,
    schedule: Planner[Plan] | None = None,
    *,
    limits: Any = None,
    measured: Any = None,
    data: Any = None,
    guess: Any = None,
    discount: float = 1.0,
    now: int | None = None,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
    seed: Any = 0,
    compiled: bool | None = None,
) -> Run[Plan]:
    """Return a plan that has not sent any message yet, to step through; arguments as for `plan`."""
    task = Task.pose(
        graph, inputs, horizon, data, sizes, parameters, now, discount, limits, compiled, measured
    )
    schedule, task = _ready(task, schedule, start, guess, seed)
    binding = schedule.bind(task)
    if task.start is None and isinstance(binding, BellmanBinding):
        binding = binding.undecided
    return Run(binding, task, compiled, schedule)


def _ready(
    task: Task, schedule: Planner[Any] | None, start: Any, guess: Any, seed: Any
) -> tuple[Planner[Any], Task]:
    schedule = routing.for_plan(task, schedule)
    if isinstance(start, Stream):
        raise DataError("A plan starts from a stream's beliefs. Pass start=live.beliefs.")
    if start is not None:
        task = replace(task, start=initial_state.read(task.stage, start, task))
    elif schedule.local or task.beyond_riccati:
        task = prior.started(task)
    task = sensors.widened(task, start) if task.start else task
    return schedule, replace(task.guessing(guess), seed=seed)
