"""Following a user's differential equation over one step, inside a rule.

The method is Gragg's smoothed midpoint rule, extrapolated to order eight, with substeps chosen by
its difference from order six. It is explicit, so it refuses what is very stiff.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine import derivatives, linalg
from factorgraph.engine.cases import entry
from factorgraph.engine.control import each, loop
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.auditing import Function, finite
from factorgraph.messages.nonlinear.functions import Applied, recordings
from factorgraph.messages.quadratic import square

#: The ports of a flow that are not arguments of its function.
START, STEP, DIFFUSION = "start", "dt", "diffusion"
#: The most substeps that are tried within one step.
MOST_SUBSTEPS = 5000
#: A substep of under this share of the step is taken whatever its error, as at a corner.
SHORTEST = 1e-14
#: An entry is held to the tolerance only if it moves by this share of the largest like it.
FAINT = 1e-9
#: How much less exactly the noise's covariance is followed than the state.
NOISE_SLACK = 100.0
#: The share of a state that is lost to round-off.
ROUND_OFF = 1e-15
#: How many parts each run of the midpoint rule cuts a substep into.
PARTS = (2, 4, 6, 8)
#: Every run reads the rate at multiples of 1/24 of a substep, so all miss a cycle of that period.
#: One more reading, this far in, shows it: it then strays by over `SUSPECT` of the most they saw.
PROBE, SUSPECT = (math.sqrt(5) - 1) / 200, 0.1
#: The power of a substep that its estimated error grows by, and how much shorter to aim.
ORDER, SAFETY = 2 * len(PARTS) - 1, 1.1


def _stages() -> np.ndarray:
    """Return a row for each evaluation of the rate but the first. The last is the `PROBE`.

    It has the length of a part, whether a run starts there, and its weights in result and error.
    """

    def weight(k: int, among: Sequence[int]) -> float:
        return math.prod(k * k / (k * k - j * j) for j in among if j != k) * (k in among)

    ends = {k: [weight(k, PARTS), weight(k, PARTS) - weight(k, PARTS[1:])] for k in PARTS}
    rows = [[1 / k, i == 0, *(ends[k] if i == k - 1 else (0, 0))] for k in PARTS for i in range(k)]
    return np.array([*rows, [PROBE, True, 0, 0]])


STAGES = _stages()


def extrapolated(rate: Callable[[Array], Array], z: Array, first: Array, h: Array) -> Tree:
    """Return the change over a substep h from z, where the rate is `first`, and its error."""

    def stage(i: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        (before, now, change, error, wobble, seen, _), row = state, entry(STAGES, i)
        part, starts = h * row[0], row[1] > 0
        before, now = np.where(starts, 0.0, before), np.where(starts, part * first, now)
        here = rate(z + now)
        after, stray = before + 2 * part * here, abs(here - first)
        smooth = (before + 2 * now + after) / 4
        sums = change + row[2] * smooth, error + row[3] * smooth, wobble + row[2] * (smooth - now)
        return now, after, *sums, np.maximum(seen, stray), np.maximum(stray - SUSPECT * seen, 0.0)

    # Across a jump, all the runs may agree on a wrong value. Only their smoothing tells of that.
    *_, change, error, wobble, _, missed = loop(len(STAGES), stage, (np.zeros(z.shape),) * 7)
    return change, abs(error) + abs(wobble) + h * missed


def integrated(
    rate: Callable[[Array], Array], start: Array, allowed: Callable[..., Array], count: Array
) -> tuple[Array, Array]:
    """Return z(1) where ``z' = rate(z)``, or NaN, and the share of the way that was not made.

    ``allowed(reach, h, first)`` is the error that each entry may gain in a substep h, given the
    farthest that each has moved. Substeps divide the rest of the way evenly, at first into `count`,
    so that their lengths have no derivatives.
    """

    def substep(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        z, reach, left, count = state
        h, first = left / count, rate(z)
        change, error = extrapolated(rate, z, first, h)
        farther, finite = np.maximum(reach, abs(z + change - start)), np.isfinite(change).all()
        excess = (error / (allowed(farther, h, left == 1) + 1e-300)).max()
        excess = np.where(finite & (excess < 1e7), excess, 1e7)
        taken = finite & ((excess <= 1) | (h < SHORTEST))
        hopeful = taken | ((h >= SHORTEST) & np.isfinite(first).all())
        ahead = np.where(taken, count - 1, count)
        shrink = np.maximum(SAFETY * np.exp(np.log(excess + 1e-300) / ORDER), 0.25)
        return (
            np.where(taken, z + change, z),
            np.where(taken, farther, reach),
            h * ahead,
            np.where(hopeful, np.ceil(ahead * shrink), 0.0),
        )

    state = start, np.zeros(start.shape), np.float64(1.0), count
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

    def __call__(self, at: Array) -> Array:
        """Return the values (..., size, count) at some points (..., n, count).

        The points take the same substeps, so that their differences are smooth.
        """
        rule = functools.partial(self._together, at.shape[-1])
        return self._over(rule, [at.mT.reshape(*at.shape[:-2], -1)]).mT

    def linearised(self, at: Array, sloped: bool = True) -> tuple[Array, Array, Array]:
        """Return, at one point (..., n), the value, the Jacobian and the noise that gathers.

        Unless `sloped`, the Jacobian is only that by the start.
        """
        return self._over(functools.partial(self._with_slopes, sloped), [at])

    def _at(self, point: Array, fixed: Mapping[str, Array]) -> Array:
        return self._together(1, point, fixed)[0]

    def _together(self, count: int, points: Array, fixed: Mapping[str, Array]) -> Array:
        points = points.reshape(count, points.shape[-1] // count)
        every = {k: points[:, at] for k, at in self.parts.items()}
        start = np.broadcast_to({**fixed, **every}[START], (count, self.size))

        def rate(x: Array, sound: Any = None) -> Array:
            def one(i: Array) -> Array:
                return self._rate(self._ports(entry(points, i), fixed), entry(x, i), sound)

            return each(count, one)

        first = self._ports(points[0], fixed)
        end, left = integrated(rate, start, *self._accuracy(first, start))
        return self._checked(first, end, left, rate(start, finite))

    def _with_slopes(self, sloped: bool, point: Array, fixed: Mapping[str, Array]) -> Tree:
        """Integrate ``S' = J S + B`` and ``W' = J W + W J' + Q`` along with the state.

        The substeps must suit these too: a state at rest hides how stiff its plant is.
        """
        n, ports, tol = self.size, self._ports(point, fixed), self._factor.tol
        held = [name for name in self.parts if sloped and name != START]
        spans = linalg.spans({name: ports[name].shape[-1] for name in (START, *held)})
        m, noisy = max(at.stop for at in spans.values()), self._factor.noisy
        Q = ports[STEP] * square(ports[DIFFUSION], ports[DIFFUSION].ndim, n)
        of_state, count = self._accuracy(ports, ports[START])

        def packed(x: Array, S: Array, W: Array) -> Array:
            return np.concatenate([x, S.reshape(-1), *[W.reshape(-1)] * noisy])

        def parts(z: Array) -> tuple[Array, Array, Array]:
            W = z[n + n * m :].reshape(n, n) if noisy else np.zeros((n, n))
            return z[:n], z[n : n + n * m].reshape(n, m), W

        def rate(z: Array) -> Array:
            x, S, W = parts(z)
            value, slope = self._slopes(ports, x, held)
            J, B = slope[:, :n], np.where(np.arange(m) < n, 0.0, slope)
            return packed(value, J @ S + B, J @ W + (J @ W).T + Q)

        def allowed(reach: Array, h: Array, first: Array) -> Array:
            x, S, W = parts(reach)
            sd = np.sqrt(linalg.diagonal(W) + FAINT * W.max())
            # Noise that has passed through several integrators starts too flat to judge.
            noise = np.where(first, np.inf, NOISE_SLACK * tol * linalg.outer(sd, sd))
            return packed(of_state(x, h), np.where(np.eye(n, m) > 0, tol * (1 + S), np.inf), noise)

        start = packed(ports[START], np.eye(n, m), np.zeros((n, n)))
        end, left = integrated(rate, start, allowed, count)
        x, S, W = parts(end)
        S = linalg.join([S[:, spans[name]] for name in self.parts], -1, 2) if sloped else S
        return self._checked(ports, x, left, self._rate(ports, ports[START], finite)), S, W

    def _ports(self, point: Array, fixed: Mapping[str, Array]) -> dict[str, Array]:
        return {k: point[self.parts[k]] if k in self.parts else fixed[k] for k in self.values}

    def _rate(self, ports: Mapping[str, Array], x: Array, sound: Any = None) -> Array:
        """Return the drift at x, with the step as the unit of time."""
        reads = self._factor.reads
        arguments = [ports[k] if isinstance(k, str) else x if k is None else x[[*k]] for k in reads]
        return ports[STEP] * self._function(arguments, None, sound)

    def _slopes(self, ports: Mapping[str, Array], x: Array, held: Sequence[str]) -> Tree:
        """Return the `_rate`, and its Jacobian by x and some held ports, end to end."""
        spans = linalg.spans({name: ports[name].shape[-1] for name in (START, *held)})

        def drift(vector: Array, rest: Mapping[str, Array]) -> Array:
            own = {name: vector[at] for name, at in spans.items()}
            return self._rate({**rest, **own}, own[START])

        jacobian = derivatives.jacobian(drift, recordings(self._factor, tuple(spans)))
        rest = {name: value for name, value in ports.items() if name not in spans}
        return jacobian(np.concatenate([x, *(ports[name] for name in held)]), rest)

    def _accuracy(self, ports: Mapping[str, Array], x: Array) -> tuple[Callable[..., Array], Array]:
        """Return the error allowed in states x (..., n), and how many substeps to try first.

        That is a share of their movement, or else the round-off in them and in what drives them.
        """
        J, tol = self._slopes(ports, ports[START], ())[1], self._factor.tol
        pace = np.sqrt(abs((J * J.T).sum()) / min(self.size, 2))  # the size of its eigenvalues
        count = np.ceil(SAFETY * pace / (math.factorial(ORDER) * tol) ** (1 / ORDER))
        blur, others = ROUND_OFF * abs(x), abs(J.T) * (1 - np.eye(self.size))
        first = blur @ abs(J.T)
        second = first @ others
        third = second @ others

        def allowed(reach: Array, h: Array, *_: Array) -> Array:
            share = np.minimum(np.maximum(4 * h, 0.01), 1.0)  # the errors of many substeps add up
            noise = blur + h * (first + h * (second + h * third))
            return share * tol * (reach + FAINT * reach.max()) + noise

        return allowed, np.where(count > 1, np.minimum(count, 1e6), 1.0)

    def _checked(self, ports: Mapping[str, Array], end: Array, left: Array, drift: Array) -> Array:
        """Return the end of a step. It is a fault if some way is `left`, with all else finite."""
        given = [left, ports[STEP], ports[START], drift]
        return end + self._arrival(given, None, lambda left: left == 0)


def _way_left(left: Array, *_: Array) -> Array:
    return left


class Arrival(Function):
    """Reports a step that was not completed. Compiled code notes it as it does a user's fault."""

    def complaint(self, given: Tree, result: Tree) -> str:
        """Return the message for an unfinished step."""
        left, dt, start, *_ = given[0]
        return (
            f"{self} is too stiff to follow from {start} over a step of {dt:g}, or it blows up, "
            f"jumps or is undefined there: the substeps (at most {MOST_SUBSTEPS:,}) came "
            f"{1 - left:.1%} of the way. An affine drift may be of any stiffness. Otherwise put "
            "the fastest state at its equilibrium, smooth the jump, or take shorter steps."
        )
