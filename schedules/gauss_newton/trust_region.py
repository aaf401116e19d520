"""Steps that stay within a trust region, by Levenberg and Marquardt's damping (Moré 1978).

The region bounds each component's change as a share of its magnitude. Bounds from the slopes would
let a rate that has little effect run off to where it has none, as in ``exp(-rate * t)``.
"""

from collections.abc import Sequence

import numpy as np

from factorgraph.messages.rows import Rows
from factorgraph.schedules.gauss_newton.plan import TangentPlan
from factorgraph.schedules.junction.evidence import Evidence

#: A damped step may reach between these shares of the radius.
SHORTEST, LONGEST = 0.6, 1.4
#: The most dampings that are tried for one step, and how far each falls until one is too little.
MOST_SOLVES, FALL = 10, 30.0


def magnitudes(plan: TangentPlan, point: np.ndarray) -> np.ndarray:
    """Return, for each cell, the root mean square of that component over its variable's sites."""
    kinds = plan.components + (plan.components.max() + 1) * np.arange(len(point))[:, None]
    squares = np.bincount(kinds.ravel(), np.where(np.isnan(point), 0.0, point * point).ravel())
    return np.sqrt(squares / np.bincount(kinds.ravel()).clip(1))[kinds]


def reach(step: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return each member's largest change, as a share of its `scale`."""
    return (abs(step) / _nonzero(scale)).max(1)


def bounded_step(
    plan: TangentPlan,
    evidence: Evidence,
    tangents: Sequence[Rows],
    radius: np.ndarray,
    scale: np.ndarray,
    damping: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the best step whose `reach` is about `radius` at most, and its damping.

    `damping` is tried first. Rows without noise are met, however far that takes the step.
    """
    if np.isinf(radius).all():
        return plan.step(evidence, tangents, None), np.zeros(len(radius))
    residuals = (np.where(rows.exact, 0.0, rows.values[..., -1]) for rows in tangents)
    # With this much, a step to the radius would cost more than any step could gain.
    enough = sum((x * x).sum((1, 2)) for x in residuals) / radius**2
    low, high, damping = np.full(len(radius), -1.0), enough, np.minimum(damping, enough)
    for solves in range(1, MOST_SOLVES + 1):
        step = plan.step(evidence, tangents, damping[:, None] / _nonzero(scale) ** 2)
        ratio = reach(step, scale) / radius
        long, short = (
            ~(ratio < LONGEST) & (damping < enough / 2),
            (ratio < SHORTEST) & (damping > 0),
        )
        if solves == MOST_SOLVES or not (long | short).any():
            break
        low, high = np.where(long, damping, low), np.where(short, damping, high)
        between = np.where(low > 0, np.sqrt(abs(low) * high), high / FALL)
        more = np.fmin(np.where(damping > 0, damping * ratio**2, np.inf), between)
        damping = np.select([long, short & (low < 0), short], [more, 0.0, between], damping)
    return step, damping


def _nonzero(scale: np.ndarray) -> np.ndarray:
    return np.where(scale > 0, scale, 1.0)
