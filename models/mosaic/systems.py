"""The two MOSAIC systems, each as a graph and a schedule.

Times are in seconds at the default bandwidth, and stretch as the bandwidth falls.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from factorgraph.errors import GraphError
from factorgraph.expressions import select
from factorgraph.graph import Graph
from factorgraph.models.mosaic.tracking import Tracking
from factorgraph.nodes import (
    Aim,
    Blend,
    Categorical,
    Dirichlet,
    Gamma,
    MatrixNormalWishart,
    Normal,
    NormalGamma,
    NormalPrecision,
    Regression,
    Sticky,
)
from factorgraph.options import require_count
from factorgraph.schedules import Hypotheses, Online
from factorgraph.variables import Variable

#: The most modules or hypotheses. The work of pruning grows as the square of their product.
MOST = 64
#: The prior of a noise that all the modules share is worth this many readings, and the noise
#: forgets over this time.
READINGS, NOISE_MEMORY = 0.5, 10.0
#: In units of the state's scales: the doubt about the first state, a wild reading's error at first
#: guess, and how far the position may jump at a wild reading.
START, WILD, JUMP = 100.0, 1.0, 0.1
#: A step's change of position strays from the trapezoid rule by this share of ``dt * increment``.
SLIP = 0.01


@dataclass(frozen=True, kw_only=True)
class System:
    """What both systems have: modules that each predict the scaled change of state.

    Parameters
    ----------
    modules
        How many there may be.
    precision
        The prior precision of a predictor's weights, in readings.
    shape, noise
        The prior of its noise: a Gamma shape, and a standard deviation in units of the change.
    memory
        The time over which a predictor forgets.
    dither
        The size of the noise that explores.
    """

    modules: int = 6
    precision: float
    shape: float
    noise: float
    memory: float
    dither: float

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is int:
                require_count(value, each.name, 1, MOST, GraphError)
            if each.type is float and not (isinstance(value, int | float) and value > 0):
                raise GraphError(f"{each.name} must be a positive number, not {value!r}.")

    def prior(
        self, predictor: Any, mean: Any, axes: int, firmness: Any = 1.0
    ) -> MatrixNormalWishart:
        """Return the prior of the predictors, whose precision is multiplied by `firmness`."""
        dof, scatter = 2 * self.shape + axes - 1, 2 * self.shape * self.noise**2
        return MatrixNormalWishart(predictor, mean, firmness * self.precision, dof, scatter)


@dataclass(frozen=True, kw_only=True)
class Beam(System):
    """The default: sticky switching, modules on demand, a few hypotheses, control by the predictor.

    The state is hidden behind noisy sensors. The modules share the noise of those and of the plant,
    and learn both, so a module's own `noise` is slight: it mainly sets the scale of its weights.

    Parameters
    ----------
    hypotheses
        How many paths of modules to keep.
    dwell
        The expected stay in one regime.
    novelty
        The odds of a switch opening a module, against its going to one given module.
    firmness
        How many times the prior precision of the state's weights is that of the input's.
    disturbance, sensor
        First guesses at the plant's noise and the sensors', in units of one step's change.
    outliers
        The probability that a reading is wild.
    merge, retire
        The stay after which a module may merge with another, and the use below which it retires.
    """

    precision: float = 4e-5
    shape: float = 1.0
    noise: float = 0.02
    memory: float = 10.0
    dither: float = 0.5
    hypotheses: int = 8
    dwell: float = 2.0
    novelty: float = 1.0
    firmness: float = 10.0
    disturbance: float = 0.2
    sensor: float = 0.2
    outliers: float = 0.01
    merge: float = 0.2
    retire: float = 0.1

    #: The variable whose belief weighs the modules in each input.
    responsibility = "module"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.outliers >= 1:
            raise GraphError(f"outliers is a probability below 1, not {self.outliers!r}.")

    def graph(self, task: Tracking, rng: np.random.Generator) -> Graph:
        """Return the generative story, and the node that chooses the input."""
        g, n = Graph(), task.axes
        state = self._sensed(g, task)
        t = task.terms(g, state, centred=True)
        module = g.discrete("module", self.modules, over="time")
        predictor, process = g.random("predictor", over="modules"), g.random("process_noise")
        chosen, disturbance = select(predictor, module), g.real("disturbance", n, over="time")
        firmness = np.r_[np.full(task.order * n + 1, self.firmness), np.ones(n)]
        return g.add(
            self.prior(predictor, 0.0, n, firmness),
            _noise_prior(process, np.full(n, self.disturbance)),
            Categorical(module.first, np.full(self.modules, 1 / self.modules)),
            Sticky(module, min(1 / task.steps(self.dwell), 0.5), self.novelty),
            NormalPrecision(disturbance, 0.0, process),
            # The constant takes up a steady load.
            Regression(t.change, chosen, on=[*t.before, 1.0, t.last_input], offset=disturbance),
            Aim(
                t.u,
                chosen,
                [*t.now, 1.0],
                t.wanted,
                self.dither * t.dither,
                task.scales.input,
                task.u_max,
            ),
        )

    def schedule(self, task: Tracking) -> Online:
        """Return the schedule. Idle modules do not forget."""
        merge, retire = (math.ceil(task.steps(x)) for x in (self.merge, self.retire))
        noises = [f"{x}_noise" for x in ("process", "position", "velocity")[: task.order + 1]]
        kept = dict.fromkeys(noises, _kept(task, NOISE_MEMORY))
        kept["predictor"] = _kept(task, self.memory)
        return Hypotheses(kept, weighted=True, keep=self.hypotheses, merge=merge, retire=retire)

    def _sensed(self, g: Graph, task: Tracking) -> list[Variable]:
        """Add the hidden positions and velocities with their sensors, and return them."""
        import xarray as xr

        n, scales, reading = task.axes, task.scales, task.reading(g)
        state = [g.real(name, n, over="time") for name in ("position", "velocity")[: task.order]]
        # A bad reading is wild in its velocities alone, or throughout.
        kinds = ["none", *["velocity"] * (task.order - 1), "all"]
        wild = g.discrete("wild", kinds, over="time")
        g.add(Categorical(wild, [1 - self.outliers, *[self.outliers / task.order] * task.order]))
        steps = [task.dt * scales.increment, scales.increment][-task.order :]
        for i, x in enumerate(state):
            own, noise = slice(i * n, (i + 1) * n), g.random(f"{x.name}_noise", over="readings")
            sizes = [
                WILD * scales[i] if k in (x.name, "all") else self.sensor * steps[i] for k in kinds
            ]
            g.add(
                Normal(x.first, task.target[0, own], (START * scales[i]) ** 2),
                _noise_prior(noise, xr.DataArray(sizes, dims=["readings", "axis"])),
                NormalPrecision(reading[own], x, select(noise, wild)),
            )
        if task.order == 2:
            position, velocity = state
            moved = position.prev + task.dt / 2 * (velocity.prev + velocity)
            # Were a position unable to jump, every reading after a real jump would count as wild.
            slip = np.array([SLIP * steps[0], SLIP * steps[0], JUMP * scales.position])
            g.add(Normal(position, moved, select(slip**2, wild)))
        return state


@dataclass(frozen=True, kw_only=True)
class Paper(System):
    """The system of Osaga, Hirayama, Takenouchi and Ishii: a mixture with paired inverse models.

    The paper gives no constants. The defaults were tuned for its Bayesian form.

    Parameters
    ----------
    estimate
        ``"bayes"`` weighs modules by the variational message, and ``"map"`` by point estimates.
    concentration, weights_memory
        The Dirichlet prior of the mixing weights, and the time over which they forget.
    jitter
        The spread of the predictors' prior means, which is all that tells modules apart.
    ridge
        The prior precision of the controllers' weights.
    """

    estimate: Literal["bayes", "map"] = "bayes"
    precision: float = 0.16
    shape: float = 1.6
    noise: float = 0.2
    memory: float = 25.0
    dither: float = 0.15
    concentration: float = 0.3
    weights_memory: float = 0.037
    jitter: float = 0.29
    ridge: float = 0.01

    #: The variable whose mean weighs the modules in each input.
    responsibility = "weights"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.estimate not in ("bayes", "map"):
            raise GraphError(f"estimate is 'bayes' or 'map', not {self.estimate!r}.")

    def graph(self, task: Tracking, rng: np.random.Generator) -> Graph:
        """Return the generative story, the inverse models, and the node that blends them."""
        g, n = Graph(), task.axes
        t = task.terms(g, [task.reading(g)], centred=False)
        module, weights = g.discrete("module", self.modules, over="time"), g.random("weights")
        predictor, controller = (g.random(x, over="modules") for x in ("predictor", "controller"))
        means = self.jitter * rng.standard_normal((self.modules, n, (task.order + 1) * n))
        inverse = select(controller, module)
        return g.add(
            Dirichlet(weights, self.concentration),
            self.prior(predictor, means, n),
            NormalGamma(controller, 0.0, self.ridge, shape=1.0, rate=1.0),
            Categorical(module, weights),
            Regression(t.change, select(predictor, module), on=[*t.before, t.last_input]),
            Regression(t.last_input, inverse, on=[*t.before, t.change]),
            Blend(
                t.u,
                inverse,
                [*t.now, t.wanted],
                weights,
                self.dither * t.dither,
                task.scales.input,
                task.u_max,
            ),
        )

    def schedule(self, task: Tracking) -> Online:
        """Return the schedule. The controllers learn by online EM, under the predictors' shares."""
        slow, fast = _kept(task, self.memory), _kept(task, self.weights_memory)
        return Online(
            {"predictor": slow, "controller": slow, "weights": fast},
            evidence="expected" if self.estimate == "bayes" else "plug-in",
            passive=["controller"],
        )


#: The paper's system in its two forms, each with constants tuned for it in the same way.
BAYES = Paper()
MAP = Paper(
    estimate="map",
    precision=0.016,
    shape=1.4,
    noise=0.33,
    memory=12.0,
    dither=0.021,
    concentration=0.0019,
    weights_memory=0.0087,
    jitter=1.2,
)
NAMED: dict[str, Beam | Paper] = {"beam": Beam(), "bayes": BAYES, "map": MAP}


def _noise_prior(precision: Variable, deviations: Any) -> Gamma:
    return Gamma(precision, READINGS / 2, READINGS / 2 * deviations**2)


def _kept(task: Tracking, memory: float) -> float:
    return math.exp(max(-1 / task.steps(memory), -700.0))
