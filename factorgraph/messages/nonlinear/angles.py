"""Components that lie on a circle. A period of zero marks one that does not."""

import numpy as np

from factorgraph.engine.tree import Array


def turns(values: Array, periods: np.ndarray) -> Array:
    """Return the whole turns in some values, in their own units; none where a value is missing."""
    count = np.rint(values / np.where(periods > 0, periods, 1.0))
    return np.where(np.isnan(values), 0.0, count * periods)


def wrapped(values: Array, periods: np.ndarray) -> Array:
    """Return the values with each angle within half a period of zero."""
    return values - turns(values, periods) if periods.any() else values
