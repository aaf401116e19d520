"""Following a user's differential equation over one step, inside a rule.

The method is the midpoint rule extrapolated to order eight (Gragg, Bulirsch and Stoer), with
substeps chosen by its difference from order six. It is explicit, so it refuses what is very stiff.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import derivatives, linalg
from factorgraph.engine.auditing import Function
from factorgraph.engine.cases import entry
from factorgraph.engine.control import loop
from factorgraph.engine.tree import Array, Tree
from factorgraph.errors import DataError, FactorGraphError
from factorgraph.messages.functions import Applied, recordings
from factorgraph.messages.quadratic import square

#: The ports of a flow that are not arguments of its function.
START, STEP, DIFFUSION = "start", "dt", "diffusion"
#: The most substeps that are tried within one step.
MOST_SUBSTEPS = 5000
#: A substep of under this share of the step is taken whatever its error, as at a corner.
SHORTEST = 1e-9
#: An entry is held to the tolerance only if it moves by this share of the largest like it.
FAINT = 1e-9
#: How much less exactly the noise's covariance is followed than the state.
NOISE_SLACK = 100.0
#: The share of itself by which the state is moved to see what round-off does to the drift.
JOLT = 1e-13
#: How many parts each run of the midpoint rule cuts a substep into.
PARTS = (2, 4, 6, 8)


def _stages() -> np.ndarray:
    """Return a row for each evaluation of the rate but the first.

    It has the length of a part, whether a run starts there, and its weights in result and error.
    """

    def weight(k: int, among: Sequence[int]) -> float:
        return math.prod(k * k / (k * k - j * j) for j in among if j != k) * (k in among)

    ends = {k: [weight(k, PARTS), weight(k, PARTS) - weight(k, PARTS[1:])] for k in PARTS}
    return np.array(
        [[1 / k, i == 1, *(ends[k] if i == k - 1 else (0, 0))] for k in PARTS for i in range(1, k)]
    )


STAGES = _stages()


def extrapolated(rate: Callable[[Array], Array], z: Array, h: Array) -> tuple[Array, Array]:
    """Return the change in z over a substep h, and an estimate of its error."""
    first = rate(z)

    def stage(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        (before, now, change, error), row = state, entry(STAGES, i)
        part, starts = h * row[0], row[1] > 0
        before, now = np.where(starts, 0.0, before), np.where(starts, part * first, now)
        after = before + 2 * part * rate(z + now)
        return now, after, change + row[2] * after, error + row[3] * after

    return loop(len(STAGES), stage, (np.zeros(z.shape),) * 4)[2:]


def integrated(
    rate: Callable[[Array], Array], start: Array, allowed: Callable[..., Array]
) -> tuple[Array, Array]:
    """Return z(1) where ``z' = rate(z)``, or NaN, and the share of the way that was not made.

    ``allowed(reach, h, first)`` is the error that each entry may gain in a substep h, given the
    farthest that each has moved. Substeps divide the rest of the way evenly, so that their lengths
    have no derivatives.
    """

    def substep(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, reach, left, count = state
        h = left / count
        change, error = extrapolated(rate, z, h)
        farther, finite = np.maximum(reach, abs(z + change - start)), np.isfinite(change).all()
        excess = (abs(error) / (allowed(farther, h, left == 1) + 1e-300)).max()
        excess = np.where(finite & (excess < 1e7), excess, 1e7)
        taken = finite & ((excess <= 1) | (h < SHORTEST))
        ahead = np.where(taken, count - 1, count)
        shrink = np.maximum(1.1 * np.exp(np.log(excess + 1e-300) / 7), 0.25)
        return (
            np.where(taken, z + change, z),
            np.where(taken, farther, reach),
            h * ahead,
            np.where(taken | (h >= SHORTEST), np.ceil(ahead * shrink), 0.0),
        )

    state = start, np.zeros(start.shape), np.float64(1.0), np.float64(1.0)
    end, _, left, _ = loop(MOST_SUBSTEPS, substep, state, lambda state: state[-1] == 0)
    return np.where(left == 0, end, np.nan), left


class Flow(Applied):
    """Where a factor's `function`, a rate of change, takes the state in one step.

    The factor's `reads` has, for each argument, a port's name or some components of the state.
    """

    def __init__(
        self, factor: Any, size: int, values: Mapping[str, Any], moving: Sequence[str] = ()
    ) -> None:
        super().__init__(factor, size, values, moving)
        self._factor, self._arrival = factor, Arrival(_way_left, "drift", factor)

    def linearised(self, at: Array, sloped: bool = True) -> tuple[Array, Array, Array]:
        """Return, at one point (..., n), the value, the Jacobian and the noise that gathers.

        Unless `sloped`, the Jacobian is only that by the start.
        """
        return self._over(functools.partial(self._with_noise, sloped), [at])

    def _at(self, point: Array, fixed: Mapping[str, Array]) -> Array:
        ports = self._ports(point, fixed)
        rate = functools.partial(self._rate, ports)
        end, left = integrated(rate, ports[START], self._allowance(ports))
        return self._checked(ports, end, left)

    def _with_noise(self, sloped: bool, point: Array, fixed: Mapping[str, Array]) -> Tree:
        """Integrate ``S' = J S + B`` and ``W' = J W + W J' + Q`` along with the state.

        The substeps must suit these too: a state at rest hides how stiff its plant is.
        """
        n, ports = self.size, self._ports(point, fixed)
        held = [name for name in self.parts if sloped and name != START]
        spans = linalg.spans({name: ports[name].shape[-1] for name in (START, *held)})
        others = [ports.pop(name) for name in held]
        m = sum(x.shape[-1] for x in others) + n
        Q = ports[STEP] * square(ports[DIFFUSION], ports[DIFFUSION].ndim, n)

        def drift(vector: Array, rest: Mapping[str, Array]) -> Array:
            own = {name: vector[at] for name, at in spans.items()}
            return self._rate({**rest, **own}, own[START])

        jacobian = derivatives.jacobian(drift, recordings(self._factor, (START, *held)))

        def parts(z: Array) -> tuple[Array, Array, Array]:
            return z[:n], z[n : n + n * m].reshape(n, m), z[n + n * m :].reshape(n, n)

        def rate(z: Array) -> Array:
            x, S, W = parts(z)
            value, slope = jacobian(np.concatenate([x, *others]), ports)
            spread = slope[:, :n] @ W
            S = slope[:, :n] @ S + np.where(np.arange(m) < n, 0.0, slope)
            return np.concatenate([value, S.reshape(-1), (spread + spread.T + Q).reshape(-1)])

        def allowed(reach: Array, h: Array, first: Array) -> Array:
            x, S, W = parts(reach)
            sd = np.sqrt(linalg.diagonal(W) + FAINT * W.max())
            # Noise that has passed through several integrators starts too flat to judge.
            noise = np.where(first, np.inf, NOISE_SLACK * tol * linalg.outer(sd, sd))
            slopes = np.where(np.eye(n, m) > 0, tol * (1 + S), np.inf)
            return np.concatenate([of_state(x, h), slopes.reshape(-1), noise.reshape(-1)])

        tol, whole = self._factor.tol, ports | dict(zip(held, others, strict=True))
        of_state = self._allowance(whole)
        start = np.concatenate([ports[START], np.eye(n, m).ravel(), np.zeros(n * n)])
        end, left = integrated(rate, start, allowed)
        x, S, W = parts(end)
        S = linalg.join([S[:, spans[name]] for name in self.parts], -1, 2) if sloped else S
        return self._checked(whole, x, left), S, W

    def _ports(self, point: Array, fixed: Mapping[str, Array]) -> dict[str, Array]:
        return {k: point[self.parts[k]] if k in self.parts else fixed[k] for k in self.values}

    def _rate(self, ports: Mapping[str, Array], x: Array, sound: Any = None) -> Array:
        """Return the drift at x, with the step as the unit of time."""
        reads = self._factor.reads
        arguments = [ports[k] if isinstance(k, str) else x if k is None else x[[*k]] for k in reads]
        return ports[STEP] * self._function(arguments, None, sound)

    def _allowance(self, ports: Mapping[str, Array]) -> Callable[..., Array]:
        """Return the error allowed in the state: a share of its movement, or else round-off."""
        x, tol = ports[START], self._factor.tol
        jolted = x * (1 + JOLT * np.sqrt(np.linspace(1.0, 0.1, self.size)))
        drift = self._rate(ports, x, lambda y: np.isfinite(y).all())
        blur = abs(self._rate(ports, jolted) - drift)
        blur = np.where(np.isfinite(blur), blur, 0.0)
        return lambda reach, h, *_: tol * (reach + FAINT * reach.max()) + h * blur

    def _checked(self, ports: Mapping[str, Array], end: Array, left: Array) -> Array:
        given = [left, ports[STEP], ports[START], *(ports[k] for k in ports if k.startswith("arg"))]
        return end + self._arrival(given, None, lambda left: left == 0)


def _way_left(left: Array, *_: Array) -> Array:
    return left


class Arrival(Function):
    """Reports a step that was not completed. Compiled code notes it as it does a user's fault."""

    def report(self, given: Tree, result: Tree, faults: list[FactorGraphError] | None) -> None:
        """Raise the error for an unfinished step, or note it if it is the first."""
        left, dt, start, *_ = given[0]
        error = DataError(
            f"{self} is too stiff to follow from {start} over a step of {dt:g}, or it blows up, "
            f"jumps or is undefined there: the substeps (at most {MOST_SUBSTEPS:,}) came "
            f"{1 - left:.1%} of the way. An affine drift may be of any stiffness. Otherwise put "
            "the fastest state at its equilibrium, smooth the jump, or take shorter steps."
        )
        if faults is None:
            raise error
        if not faults:
            faults.append(error)
