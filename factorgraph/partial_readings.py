"""Whether a rule can do without the missing components of a reading, and the refusal if not."""

from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraph.engine.control import each
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.auditing import Function


def separates(terms: Callable[[Array], Array], reading: Array) -> Array:
    """Tell whether a log density, as a function of a reading with gaps, uses all that was read.

    Terms, one for each component, must not mix what was read with what was not. Any other result
    must be a number in spite of the gaps, and depend on what was read.
    """
    gaps = np.isnan(reading)
    filled = np.where(gaps, np.where(gaps, -np.inf, reading).max(), reading)
    nudge = np.where(gaps, 0.0, 1e-3 * abs(filled) + 1e-9)
    probes = np.stack([reading, reading + nudge, filled, filled + nudge])
    plain, nudged, whole, whole_nudged = each(4, lambda i: terms(probes[i]))
    if np.shape(plain) != gaps.shape:
        return ~np.isnan(plain).any() & (plain != nudged).any()
    return np.all(np.where(gaps, _same(whole, whole_nudged), _same(plain, whole)))


class Refusal(Function):
    """Raises for part of a reading that a factor would have to drop, from compiled code too."""

    def __init__(self, factor: Any, port: str, cure: str) -> None:
        super().__init__(np.positive, f"port {port}", factor)
        self._message = (
            f"Only some components of {factor.ports[port]} were read, and {factor} cannot use them "
            f"without the others. {cure}, or mark the whole reading as missing."
        )

    def unless(self, usable: Array) -> Array:
        """Return zero, to be added to the rule's result so that the check is kept."""
        return self([np.where(usable, 0.0, 1.0)], sound=lambda flag: flag == 0)

    def complaint(self, given: Tree, result: Tree) -> str:
        """Return the message, which does not depend on the reading."""
        return self._message


def _same(a: Array, b: Array) -> Array:
    return (a == b) | (np.isnan(a) & np.isnan(b))
