"""The paper's Algorithm 2: a variational mixture of regressions on first states, and then EM."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from factorgraph.errors import DataError, inner_iterations
from factorgraph.models.identification import local, states
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.regression import regress
from factorgraph.models.manifold import graphs
from factorgraph.models.manifold.signals import end_to_end, named
from factorgraph.schedules.chain.schedules import ForwardBackward
from factorgraph.schedules.fitting.fit import fit
from factorgraph.schedules.inference import infer
from factorgraph.schedules.variational.schedule import Variational
from factorgraph.schedules.variational.starts import kmeans

#: A mode that takes no more samples than this is pruned.
FEWEST_SAMPLES = 5
#: Weak priors on standardised data, which keep a mode with few samples from running wild.
RIDGE = {"A": 1.0, "gate": 0.1}
#: Free runs may leave the range of the states in the data by this share of it.
MARGIN = 0.1
FLOOR = {"Q": 1e-6, "R": 1e-6}


class Learned(NamedTuple):
    """A `ManifoldModel`'s arrays for standardised data, with its least and greatest states."""

    arrays: dict[str, np.ndarray]
    limits: np.ndarray
    refined: bool = False
    converged: bool = True

    @property
    def live(self) -> np.ndarray:
        """Which modes were not pruned."""
        arrays = self.arrays
        return arrays["P"].sum(0) > 0 if "P" in arrays else arrays["gate_bias"] > local.NEVER / 2


@dataclass(frozen=True)
class MixtureRoute:
    """The options of `learn_manifold`, and the first estimate of any `feedthrough` matrix."""

    state_dim: int
    modes: int
    per_component: bool
    gated: bool
    iterations: int
    feedthrough: np.ndarray | None
    progress: bool | None

    def learned(self, data: Episodes, filled: Episodes, rng: np.random.Generator) -> Learned:
        """Return the model of some data. Only the start reads those whose gaps are `filled`."""
        D = self.feedthrough
        start = filled if D is None else replace(filled, y=filled.y - filled.u @ D.T)
        x, window = states.reference(start, self.state_dim)
        shares = _responsibilities(start, x, self.modes, self.gated, rng)
        if self.per_component:
            x = states.aligned(start, x, shares, window)
        arrays = _dynamics(start, x, shares, self.gated, window) | _sensing(start.y, x)
        arrays |= {} if D is None else {"D": D}
        first = Learned(arrays, extent(x, MARGIN))
        return self.continued(first, data) if self.iterations else first

    def continued(self, model: Learned, data: Episodes) -> Learned:
        """Return a model after steps of EM on some data."""
        arrays = model.arrays
        pruned = {"gate_bias": ~model.live} if self.gated else {}
        with inner_iterations() as unconverged:
            found = fit(
                graphs.recordings(arrays),
                end_to_end(data),
                ForwardBackward(graphs.collapse(arrays)),
                fixed=pruned,
                floor=FLOOR,
                ridge={name: value for name, value in RIDGE.items() if name in arrays},
                restarts=0,
                iterations=self.iterations,
                tol=1e-5 * len(data.y),
                progress=self.progress,
            )
        return model._replace(arrays=dict(found), converged=not unconverged)


def extent(x: np.ndarray, margin: float) -> np.ndarray:
    """Return the least and the greatest states, each moved out by a share of their range."""
    low, high = np.nanmin(x, 0), np.nanmax(x, 0)
    return np.array([low - margin * (high - low), high + margin * (high - low)])


def _steps(data: Episodes, x: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the times of the steps between known states, with the state, input and next state."""
    return data.windows([(x, range(-1, 0)), (data.u, range(-1, 0)), (x, range(1))])


def _responsibilities(
    data: Episodes, x: np.ndarray, modes: int, gated: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return each mode's share (samples, modes) of the step into each sample."""
    times, (before, u, after) = _steps(data, x)
    if len(times) < FEWEST_SAMPLES * (modes + 1):
        raise DataError(
            f"There is too little data: only {len(times)} steps have no gap, for {modes} modes."
        )
    mixture = graphs.regressions(x.shape[1], u.shape[1], modes, gated)
    start: dict[Any, Any] = {"s": kmeans(before, modes, rng)}
    schedule = Variational(iterations=300, tol=1e-5, start=start)
    with inner_iterations():  # this is only where EM starts
        post = infer(mixture, {"before": before, "after": after, **named(u)}, schedule)
    found = np.array(post["s"])
    found[:, found.sum(0) <= FEWEST_SAMPLES] = 0.0
    shares = np.zeros((len(x), modes))
    shares[times] = found
    return shares


def _dynamics(
    data: Episodes, x: np.ndarray, shares: np.ndarray, gated: bool, window: int
) -> dict[str, Any]:
    times, (before, u, after) = _steps(data, x)
    # States that are read from a window hold the inputs already, which would fool the choice of B.
    estimate = local.dynamics if window == 1 else local.lines
    arrays = dict(zip("ABbQ", estimate(after, before, u, shares[times]), strict=True))
    arrays["Q"] += FLOOR["Q"] * np.eye(x.shape[1])
    if not u.shape[1]:
        del arrays["B"]
    if gated:
        arrays["gate"], arrays["gate_bias"] = local.discriminant(before, shares[times])
    else:
        arrays["P"] = local.transitions(shares)
    return arrays


def _sensing(y: np.ndarray, x: np.ndarray) -> dict[str, Any]:
    known = ~np.isnan(np.hstack([x, y])).any(1)
    C, d, residual = regress(y[known], [x[known]])
    # The states were read from the outputs, so they fit too well, and EM is slow to leave zero.
    least = max(np.diag(residual).mean(), 1e-3 * min(y[known].var(0).mean(), 1.0))
    return {"C": C, "d": d, "R": np.maximum(np.diag(residual), least)}
