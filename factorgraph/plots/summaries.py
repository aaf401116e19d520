"""A result in a few named facts, for the exported page and for notebooks."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from factorgraph.errors import FactorGraphError, abridged
from factorgraph.plots.tables import written


def of_posterior(posterior: Any) -> list[tuple[str, str]]:
    """Return how good some beliefs are, and their evidence where that is finite."""
    found = [("Beliefs", _quality(posterior, "approximate"))]
    with contextlib.suppress(FactorGraphError, AttributeError):
        evidence = np.asarray(posterior.log_evidence)
        found.append(
            ("Log evidence" + ", in all" * bool(evidence.ndim), written(evidence.sum(), 7))
        )
    with contextlib.suppress(AttributeError):
        found.append(("Iterations", _listed(posterior.iterations)))
    return found


def of_plan(plan: Any) -> list[tuple[str, str]]:
    """Return how good a plan is, and its first action and cost if it was given a start."""
    found = [("Plan", _quality(plan, getattr(plan, "approximation", "local")))]
    found.append(("Horizon", "infinite" if plan.task.endless else f"{plan.task.horizon:,}"))
    if plan.task.start is None:
        return [*found, ("Start", "none given, so a law and no action")]
    action = plan.action
    actions = action if isinstance(action, dict) else {plan.task.stage.decided[0]: action}
    found += [(f"First {name}", _listed(value)) for name, value in actions.items()]
    with contextlib.suppress(AttributeError, FactorGraphError):
        found.append(("Expected cost", written(plan.cost)))
    return found


def planned_path(plan: Any) -> Mapping[str, Any]:
    """Return a plan's path; nothing if it was given no start."""
    return {} if plan.task.start is None or plan.task.endless else plan.path


def _quality(result: Any, inexact: str) -> str:
    return "not converged" if not result.converged else "exact" if result.exact else inexact


def _listed(values: Any) -> str:
    return abridged(np.ravel(values), 6, written)
