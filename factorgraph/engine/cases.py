"""Running a rule that was written for one case on every case along some leading axes."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import each
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.traced import Traced
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.pinning import Session


def over_cases(
    rule: Callable[[dict[str, Array]], Tree], arrays: Mapping[str, tuple[Array, int]]
) -> Tree:
    """Return ``rule(case)`` for each case, stacked.

    `arrays` gives each array with the number of its trailing axes that one case has.
    """
    cuts = {name: np.ndim(array) - rank for name, (array, rank) in arrays.items()}
    lead = np.broadcast_shapes(*(np.shape(arrays[name][0])[:cut] for name, cut in cuts.items()))
    count, fixed, rows = math.prod(lead), {}, {}
    for name, (array, _) in arrays.items():
        own, core = np.shape(array)[: cuts[name]], np.shape(array)[cuts[name] :]
        if math.prod(own) == 1:
            fixed[name] = np.reshape(array, core)[()]
        else:
            rows[name] = np.reshape(array, (math.prod(own), *core)), _places(own, lead)
    if not rows:
        return tree.apply(lambda x: np.reshape(x, lead + np.shape(x)), rule(fixed))
    with Session.current():
        found = each(
            count, lambda i: rule(fixed | {k: entry(x, at(i)) for k, (x, at) in rows.items()})
        )
    return tree.apply(lambda x: x.reshape(lead + x.shape[1:]), found)


def entry(array: Array, index: Array) -> Array:
    """Return ``array[index]``, where the array may be a constant and the index traced."""
    return lift(array)[index] if isinstance(index, Traced) else array[index]


def _places(own: tuple[int, ...], lead: tuple[int, ...]) -> Callable[[Array], Array]:
    """Return the map from a flat index over `lead` to one over `own`, which broadcasts to it."""
    own = (1,) * (len(lead) - len(own)) + own
    if own == lead:
        return lambda i: i
    axes = [(math.prod(lead[k + 1 :]), n, math.prod(own[k + 1 :])) for k, n in enumerate(own)]
    return lambda i: sum(i // span % n * step for span, n, step in axes if n > 1)
