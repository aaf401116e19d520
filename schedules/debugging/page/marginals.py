"""What a message says of each variable alone, for showing beside what was said before it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from factorgraph.families.discrete import normalised
from factorgraph.plots.parts import Part, cases, component, weights_of

#: The most components, and the most states or cases of each, that are compared.
MOST_COMPONENTS, MOST_CASES = 24, 256


class Marginal(NamedTuple):
    """`values` has a row for each of some `cases`: a state's probability, or a mean and an sd.

    A real's cases are the states of its modes where their weights are not known yet. Otherwise it
    has one, without a name.
    """

    name: str
    cases: tuple[str, ...]
    values: np.ndarray

    @property
    def real(self) -> bool:
        """Whether it is about a real component."""
        return self.values.shape[1] == 2


def of_joint(parts: Mapping[str, Part]) -> Iterator[Marginal]:
    """Yield the marginal of each discrete variable and real component of a message."""
    for axis in parts["probs"].axes if "probs" in parts else ():
        probs = weights_of(parts, [axis])
        if probs is not None and len(probs) <= MOST_CASES:
            yield Marginal(axis.name, tuple(axis.labels), probs[:, None])
    if "sd" not in parts or not parts["sd"].axes:
        return
    *modes, along = parts["sd"].axes
    mean, sd = (parts[name].values.reshape(-1, len(along.labels)) for name in ("mean", "sd"))
    weights = weights_of(parts, modes)
    if weights is not None and modes:
        shares = weights.reshape(-1, 1)
        mean, sd = np.where(shares > 0, mean, 0.0), np.where(shares > 0, sd, 0.0)
        centre = (shares * mean).sum(0, keepdims=True)
        sd = np.sqrt((shares * (sd**2 + (mean - centre) ** 2)).sum(0, keepdims=True))
        mean, modes = centre, []
    if len(mean) <= MOST_COMPONENTS:
        for k in range(min(len(along.labels), MOST_COMPONENTS)):
            yield Marginal(component(along, k), tuple(cases(modes)), np.c_[mean[:, k], sd[:, k]])


def of_row(parts: Mapping[str, Part], row: int, labels: tuple[str, ...]) -> Iterator[Marginal]:
    """Yield those of one message of a block, whose variable has some states or components."""
    name = next(iter(parts.values())).axes[0].labels[row]
    if "probs" in parts and "precision" not in parts and len(labels) <= MOST_CASES:
        yield Marginal(name, labels, parts["probs"].values[row, : len(labels), None])
    elif "sd" in parts and parts["sd"].values.ndim == 2:
        moments = np.c_[parts["mean"].values[row], parts["sd"].values[row]]
        for own, values in zip(labels[:MOST_COMPONENTS], moments, strict=False):
            yield Marginal(name if labels == ("0",) else f"{name}[{own}]", ("",), values[None])


def of_product(messages: Sequence[Mapping[str, Part]], name: str) -> Iterator[Marginal]:
    """Yield those of the product of some messages to one variable, if they are of a plain kind."""
    kinds = {frozenset(each.keys() & {"probs", "shift", "pinned"}) for each in messages}
    if kinds == {frozenset({"probs"})} and len(axes := messages[0]["probs"].axes) == 1:
        logs = sum(each["log_weight"].values for each in messages)
        yield Marginal(name, tuple(axes[0].labels), normalised(np.asarray(logs))[:, None])
    elif kinds == {frozenset({"shift"})} and len(axes := messages[0]["shift"].axes) == 1:
        precision, shift = (
            sum(x[part].values for x in messages) for part in ("precision", "shift")
        )
        scale = np.sqrt(np.abs(np.diagonal(precision)))
        if scale.all() and np.linalg.eigvalsh(precision / np.outer(scale, scale))[0] > 1e-12:
            cov, along = np.linalg.inv(precision), axes[0]._replace(name=name)
            moments = np.c_[cov @ shift, np.sqrt(np.diagonal(cov))]
            for k, values in enumerate(moments[:MOST_COMPONENTS]):
                yield Marginal(component(along, k), ("",), values[None])
