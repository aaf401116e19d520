"""A learned switching linear model, and what it predicts."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.errors import DataError
from factorgraph.graph import Graph
from factorgraph.models.identification.atlas import Atlas
from factorgraph.models.identification.episodes import Channels
from factorgraph.models.identification.multistep import LocalModels
from factorgraph.models.identification.projection import Projection
from factorgraph.models.manifold import graphs
from factorgraph.models.manifold.signals import first_outputs, inputs, named, recording
from factorgraph.options import generator
from factorgraph.schedules.chain.schedules import Filter
from factorgraph.schedules.inference import infer, sample
from factorgraph.schedules.streaming.opening import stream

#: How many sampled paths a free run averages, and about how many steps are drawn at a time.
PATHS, STEPS_AT_ONCE = 256, 2**19


@dataclass(frozen=True, eq=False)
class ManifoldModel:
    """Local linear dynamics on a state of few dimensions, as `learn_manifold` finds them::

        s[t] ~ softmax(gate @ x[t-1] + gate_bias)             or  P[s[t-1]]
        x[t] ~ N(A[s] @ x[t-1] + B @ u[t-1] + b[s], Q)
        y[t] ~ N(C @ x[t] + D @ u[t] + d, R)

    B is picked by the mode too if the data show that the inputs act differently in each, and D is
    there only if they show feedthrough.
    Where the outputs fold, `graph` has a chart ``r[t]``, gated on ``x[t]``, that picks C and d.

    Attributes
    ----------
    arrays
        Those arrays by name, for inputs in the data's units and y as `projection` reads it.
    projection
        From the outputs to the few combinations of them that matter; the identity for few outputs,
        and an `Atlas` for outputs that fold.
    live
        Which modes were not pruned. The others keep their places, and never occur.
    low, high
        The range of the states in the data, and a margin.
    input_scale
        The standard deviation of each input in the data.
    channels
        The names of the outputs and inputs, if the data had any. Later data are matched to them.
    refined
        Whether it was fitted by the errors of its mean path, which a free run then follows.
    error, linear_error, horizon
        On held-out data, the RMS error from 1 to `horizon` steps ahead, over the outputs' standard
        deviation; and the same for a linear model of as many states. NaN if none were held out.
    others
        Models that a short record cannot tell from this one. Only `simulate` reads them.
    """

    arrays: Mapping[str, np.ndarray]
    projection: Projection | Atlas
    live: np.ndarray
    low: np.ndarray
    high: np.ndarray
    input_scale: np.ndarray
    channels: Channels = Channels()  # noqa: RUF009
    refined: bool = False
    error: float = np.nan
    linear_error: float = np.nan
    horizon: int = 0
    others: tuple["ManifoldModel", ...] = ()

    @property
    def modes(self) -> int:
        """The number of local models that survived pruning."""
        return int(self.live.sum())

    @property
    def state_dim(self) -> int:
        """The number of states."""
        return len(self.low)

    @property
    def filtering(self) -> Filter:
        """The filter that suits the model."""
        return Filter(graphs.collapse(self.arrays))

    @functools.cached_property
    def reduced_graph(self) -> Graph:
        """The graph whose ``y`` is ``projection.readings(outputs)``. The methods run on it."""
        return graphs.plant(self.arrays)

    @functools.cached_property
    def graph(self) -> Graph:
        """The graph over ``s``, ``x``, ``y`` and ``u``, in the data's units."""
        arrays, projection = self.arrays, self.projection
        if isinstance(projection, Atlas):
            arrays, projection = graphs.charted(arrays, projection), projection.linear
        return graphs.plant(graphs.lifted(arrays, projection), *self.channels)

    def states(self, y: Any, u: Any = None) -> np.ndarray:
        """Return (time, states), whose row t is ``E[x[t] | y[:t + 1], u[:t + 1]]``."""
        return np.asarray(self._filtered(*self._recording(y, u))["x"])

    def predict(self, y: Any, u: Any = None) -> np.ndarray:
        """Return (time, outputs), whose row t is ``E[y[t] | y[:t], u[:t + 1]]``; NaN is missing."""
        readings, u = self._recording(y, u)
        live, found = stream(self.reduced_graph, schedule=self.filtering), np.empty(readings.shape)
        for t, (reading, push) in enumerate(zip(readings, u, strict=True)):
            found[t] = live.update(named(push))["y"]
            live.observe({"y": reading})
        return self.projection.outputs(found)

    def simulate(self, u: Any, y_start: Any = None, seed: Any = 0) -> np.ndarray:
        """Return the free run (len(u), outputs) under inputs `u`, which begins with `y_start`.

        It is the mean path of a `refined` model, and otherwise the mean of sampled paths; with
        `others`, the median of theirs and its own. Each is kept between `low` and `high`.
        """
        projection, u = self.projection, inputs(u, len(self.input_scale), self.channels.u)
        start = first_outputs(y_start, len(projection.offset), self.channels.y, len(u))
        known, rng = len(start), generator(seed)
        runs = [x._run(projection.readings(start), u, rng) for x in (self, *self.others)]
        found = projection.outputs(np.median(runs, 0))
        found[:known] = np.where(np.isnan(start), found[:known], start)
        return found

    def nearest(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the state whose outputs are nearest `y`, and the weight of a miss about it.

        Near that state ``e' diag(weights) e`` is ``(x - state)' weight (x - state)``
        plus a constant.
        """
        C, _, miss = self.weighted_error(y, weights)
        return np.linalg.lstsq(C, miss, 1e-10)[0], C.T @ C

    def weighted_error(self, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return F, G and h: near `y`, ``sqrt(weights) * (outputs - y) = F x + G u - h``."""
        slope, intercept = self.projection.tangent(np.where(weights > 0, y, np.nan))
        arrays, root = self.arrays, np.sqrt(weights)
        D = arrays.get("D", np.zeros((len(arrays["d"]), len(self.input_scale))))
        miss, slope = np.nan_to_num(y - intercept - slope @ arrays["d"]), root[:, None] * slope
        return slope @ arrays["C"], slope @ D, root * miss

    def _run(self, start: np.ndarray, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        post, ahead = self._filtered(start, u[: len(start)]), u[len(start) - 1 :]
        run = self._mean_path(post, ahead) if self.refined else self._sampled(post, ahead, rng)
        return np.vstack([np.asarray(post["y"])[:-1], run])

    def _mean_path(self, post: Any, u: np.ndarray) -> np.ndarray:
        if np.isnan(u).any():
            raise DataError("u has gaps. A free run needs every input.")
        fitted, v = LocalModels.of(self.arrays), np.column_stack([u, np.ones(len(u))])[:, None]
        return (
            fitted.run(np.asarray(post["x"])[-1:], v, self.low, self.high)[:, 0] @ fitted.sensor.T
        )

    def _sampled(self, post: Any, u: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        belief = {"mode": np.asarray(post["s"])[-1], "mean": np.asarray(post["x"])[-1]}
        belief["cov"] = post["x"].cov.values[-1]
        at_once = int(np.clip(STEPS_AT_ONCE // len(u), 1, PATHS))
        options: dict[str, Any] = {"sizes": {"time": len(u)}, "parameters": belief, "seed": rng}
        draws = [
            sample(self._free_run, named(u), at_once, **options)["y"].values.mean(0)
            for _ in range(-(-PATHS // at_once))
        ]
        return np.mean(draws, 0)

    @functools.cached_property
    def _free_run(self) -> Graph:
        return graphs.free_run(self.arrays, self.low, self.high)

    def _recording(self, y: Any, u: Any) -> tuple[np.ndarray, np.ndarray]:
        y, u = recording(y, u, len(self.projection.offset), len(self.input_scale), self.channels)
        return self.projection.readings(y), u

    def _filtered(self, readings: np.ndarray, u: np.ndarray) -> Any:
        return infer(self.reduced_graph, {"y": readings, **named(u)}, self.filtering)

    def __repr__(self) -> str:
        switching = "Markov" if "P" in self.arrays else "gated"
        charts = (
            f" in {len(self.projection.C)} charts" if isinstance(self.projection, Atlas) else ""
        )
        judged = (
            f"; held-out error {self.error:.3g} over {self.horizon} steps "
            f"(linear model: {self.linear_error:.3g})"
        ) * bool(self.horizon)
        return (
            f"ManifoldModel: {self.state_dim} states, {self.modes} {switching} modes, "
            f"{len(self.input_scale)} inputs, {len(self.projection.offset)} outputs{charts}{judged}"
        )
