"""A group of linear-Gaussian factors as plain matrices."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.engine.tree import Array
from factorgraph.layout.flat.graph import Flat
from factorgraph.layout.flat.groups import Group
from factorgraph.messages.gaussian import OWN, Gaussian, gaussian
from factorgraph.messages.point_masses import OUTWEIGHED, without_rank
from factorgraph.ports import prediction_error


class Residual(NamedTuple):
    """``slopes @ x + offset + z @ root = 0``, with z standard normal.

    x is the real columns end to end. The arrays share the leading axes (instances or 1, modes).
    """

    slopes: np.ndarray
    offset: np.ndarray
    root: np.ndarray


def residual(
    group: Group, numbers: Sequence[np.ndarray], known: Mapping[int, np.ndarray] | None = None
) -> Residual:
    """Return what the `forward` rule gives, less the child; or an inequality's `positive` port.

    `known` is as for `Group.log_table`, and the modes are the states of the other discrete
    columns. A known real column has no slope.
    """
    factor, known, sizes = group.factor, known or {}, group.sizes
    modes = [c for c, discrete in enumerate(group.discrete) if discrete and c not in known]
    ones = (1,) * len(modes)
    values: dict[int, Any] = {c: x.reshape(-1, *ones, *x.shape[1:]) for c, x in known.items()}
    values |= zip(modes, np.indices((1, *(sizes[c] for c in modes)), sparse=True)[1:], strict=True)
    reals = [c for c, discrete in enumerate(group.discrete) if not discrete]
    for c in set(reals) - set(known):
        values[c] = Gaussian.standard(sizes[c], c)
    ports = group.ports([values[c] for c in range(len(sizes))], numbers, 1 + len(modes))
    with np.errstate(all="ignore"):
        value = ports[factor.positive] if factor.positive else prediction_error(factor, ports)
    found = gaussian(value)
    n = found.size
    slopes = linalg.join([found.roots.get(c, np.zeros((sizes[c], n))) for c in reals], -2, 2).mT
    root = found.roots.get(OWN, np.zeros((1, n)))
    lead = np.broadcast_shapes(
        (1, *(sizes[c] for c in modes)), slopes.shape[:-2], found.mean.shape[:-1], root.shape[:-2]
    )
    return Residual(
        np.broadcast_to(slopes, (*lead, n, slopes.shape[-1])),
        np.broadcast_to(found.mean, (*lead, n)),
        np.broadcast_to(root, (*lead, root.shape[-2], n)),
    )


def true_evidence(problem: Problem, log_evidence: Array) -> Array:
    """Return the log evidence of a run in which densities may have trailed point masses."""
    if np.min(log_evidence) > -OUTWEIGHED / 2:
        return log_evidence
    differs = exact = False
    for group in Flat.of(problem).groups:
        if group.factor.linear and group.factor.varying:  # the inputs set its rank
            differs = exact = True
        elif group.factor.linear:
            root = residual(group, group.numbers(problem)).root
            with np.errstate(all="ignore"):
                ranks = (linalg.root(root.mT @ root) != 0).any(-1).sum(-1).reshape(len(root), -1)
            child = group.factor.defines
            read = child is None or child.variable.name in problem.observed
            differs |= bool((ranks != ranks[:, :1]).any())
            exact |= read and bool((ranks < root.shape[-1]).any())
    return without_rank(log_evidence) if differs and exact else log_evidence
