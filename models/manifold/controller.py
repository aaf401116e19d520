"""Control of a learned model: its graph, its costs, and a receding horizon."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np

from factorgraph.errors import DataError, GraphError
from factorgraph.graph import Graph
from factorgraph.models.identification.episodes import in_order, signal
from factorgraph.models.manifold.model import ManifoldModel
from factorgraph.nodes.cost import Cost
from factorgraph.options import require_count
from factorgraph.schedules.control.controller import Controller
from factorgraph.schedules.control.paths import PathIntegral
from factorgraph.schedules.planning.base import Planner
from factorgraph.schedules.planning.ilqr.iterated import IN_THE_LOOP

#: The paper's backward messages, repaired to count on neither lucky noise nor lucky modes.
MESSAGES = PathIntegral(noise=0.01, weights="prior")
#: Over more steps than this the modes along a path depend too much on the plan for one pass.
ONE_PASS = 4
#: The steps, for each state, that a filter's covariance is given to settle.
SETTLING = 3


class PathIntegralController:
    """Steers a learned model's outputs to a goal, planning afresh after each measurement.

    Each step costs ``e' diag(output_cost) e / 2 + u' diag(input_cost) u / 2``, where e is the
    expected output less the goal. Everything is in the units of the data. The expected
    cost of the filter's own error counts too, so it keeps clear of regions that magnify that.

    Parameters
    ----------
    model
        What `learn_manifold` returned.
    goal
        The outputs to reach: one for each channel, or one for all. NaN leaves an output free.
    output_cost, input_cost
        One for each channel, or one for all. An output of cost zero is left free.
    horizon
        How many steps to look ahead.
    u_max
        The largest size of each input, or of all.
    u_min
        The least of each input, where that is not ``-u_max``.
    schedule
        The planner. By default it is the paper's backward messages in their repaired form,
        ``PathIntegral(noise=0.01, weights="prior")``. They are `Iterated` along a path for limits,
        a horizon over 4, an input that costs nothing, or Markov switching.
    seed
        For the random input sequences that long plans start from.

    Attributes
    ----------
    graph
        The model's graph with the costs, which `factorgraph.plan` takes too.
    """

    def __init__(
        self,
        model: ManifoldModel,
        goal: Any = 0.0,
        output_cost: Any = 40.0,
        input_cost: Any = 1.0,
        horizon: int = 3,
        u_max: Any = None,
        *,
        u_min: Any = None,
        schedule: Planner[Any] | None = None,
        seed: Any = 0,
    ) -> None:
        if not isinstance(model, ManifoldModel) or "B" not in model.arrays:
            raise GraphError(
                "PathIntegralController needs a model with inputs, as learn_manifold returns it. "
                "For any other graph, add Cost nodes and use fg.Controller."
            )
        require_count(horizon, "horizon")
        p, m = len(model.projection.offset), len(model.input_scale)
        outputs, inputs = model.channels
        self.model, self._goal = model, _per_channel(goal, p, outputs, "goal")
        weights = np.where(
            np.isnan(self._goal), 0.0, _costs(output_cost, p, outputs, "output_cost")
        )
        if np.isinf(self._goal).any() or not weights.any():
            raise GraphError("goal= must be finite, with a positive output_cost on some channel.")
        effort = _costs(input_cost, m, inputs, "input_cost")
        upper = _per_channel(np.inf if u_max is None else u_max, m, inputs, "u_max")
        lower = -upper if u_min is None else _per_channel(u_min, m, inputs, "u_min")
        if not (lower < upper).all():
            raise GraphError(f"u_max= must be positive, or else above u_min=; not {u_max!r}.")
        g = model.reduced_graph.copy()
        g.add(_output_cost(g, model, self._goal, weights), Cost(g["u"], weight=effort))
        if "gate" in model.arrays:
            g.add(Cost(g["s"], _caution(model, model.weighted_error(self._goal, weights)[0])))
        limited = np.isfinite([lower, upper]).any()
        # One pass draws inputs from their cost, and is repeated for each mode of the start.
        once = horizon <= ONE_PASS and effort.all() and not limited and "gate" in model.arrays
        usual = MESSAGES if once else replace(IN_THE_LOOP, spread=tuple(2 * model.input_scale))
        self._loop = Controller(
            g,
            "u",
            horizon + 1,
            measured="y",
            schedule=schedule or usual,
            filtering=model.filtering,
            limits=(lower, upper),
            seed=seed,
        )

    @property
    def goal(self) -> np.ndarray:
        """The outputs to reach. For another goal, make another controller."""
        return self._goal.copy()

    @property
    def graph(self) -> Graph:
        """The model's graph with the costs."""
        return self._loop.graph

    @property
    def schedule(self) -> Planner[Any]:
        """The planner."""
        return self._loop.schedule

    @property
    def beliefs(self) -> Any:
        """The beliefs about the mode and the state after the last measurement."""
        return self._loop.beliefs

    @property
    def policy(self) -> Any:
        """The plan behind the last input."""
        return self._loop.policy

    def act(self, measurement: Any, applied: Any = None) -> np.ndarray:
        """Take in the outputs (NaN where missing) and return the input to apply, (inputs,).

        `applied` is the input that really acted since the last call, where it differs from the one
        returned; the first call ignores it. A call that raises changes nothing.
        """
        projection, (outputs, inputs) = self.model.projection, self.model.channels
        if outputs and not isinstance(measurement, Mapping | None):
            measurement = in_order(measurement, "y", outputs, timed=False).array
        if inputs and not isinstance(applied, Mapping | None):
            applied = in_order(applied, "applied=", inputs, timed=False).array
        if projection.reduces and measurement is not None:
            measurement = projection.readings(signal([measurement], "y", len(self._goal))[0])
        return self._loop.act(measurement, applied)

    def to_saved(self) -> dict[str, Any]:
        """Return the model, the goal and the loop's state, for `factorgraph.save`."""
        return {"model": self.model, "goal": self.goal, "loop": self._loop}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        """Return a controller that continues as the saved one would."""
        self = cls.__new__(cls)
        self.model, self._goal, self._loop = saved["model"], saved["goal"], saved["loop"]
        return self

    def __copy__(self) -> Self:
        """Return a controller that goes on from here by itself."""
        return self.from_saved(self.to_saved() | {"loop": copy.copy(self._loop)})

    def __repr__(self) -> str:
        return f"PathIntegralController at time {self._loop.time}, of a {self.model}"


def _output_cost(g: Graph, model: ManifoldModel, goal: np.ndarray, weights: np.ndarray) -> Cost:
    if "D" in model.arrays:
        C, D, miss = model.weighted_error(goal, weights)
        return Cost(C @ g["x"] + D @ g["u"] - miss)
    target, weight = model.nearest(goal, weights)
    return Cost(g["x"] - target, weight=weight)


def _caution(model: ManifoldModel, F: np.ndarray) -> np.ndarray:
    """Return the cost ``|F e|**2 / 2`` that each mode makes of the filter's error, on average.

    A plan takes the state as known at every step. In fact no input can cancel the filter's error,
    and the mode's matrix A carries that into the next state, so a steep region costs more.
    """
    A, C, Q, R = (model.arrays[name] for name in "ACQR")
    carried = np.zeros_like(A)
    for _ in range(SETTLING * model.state_dim):
        prior = carried + Q
        gain = np.linalg.solve(C @ prior @ C.T + np.diag(R), C @ prior).mT
        carried = A @ (prior - gain @ C @ prior) @ A.mT
    return (F.T @ F * carried).sum((1, 2)) / 2


def _per_channel(value: Any, count: int, names: Any, name: str) -> np.ndarray:
    found = in_order(value, f"{name}=", names, timed=False).array
    try:
        return np.broadcast_to(np.array(found, float), count).copy()
    except (TypeError, ValueError):
        raise DataError(
            f"{name}= takes one number, or {count}: one a channel; not {value!r}."
        ) from None


def _costs(value: Any, count: int, names: Any, name: str) -> np.ndarray:
    costs = _per_channel(value, count, names, name)
    if not ((costs >= 0) & (costs < np.inf)).all():
        raise GraphError(f"{name}= must be finite and not negative, not {value!r}.")
    return costs
