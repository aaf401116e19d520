"""New beliefs about the sources behind some Gaussians, and so about every vector made of them.

Many outputs of a few sources are cheap to work on there. Each output is one linear function of the
sources, and matching its moments is a rank-one update of their root (Potter's).
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg, tree
from factorgraph.engine.cases import entry
from factorgraph.engine.control import loop, scan
from factorgraph.engine.tree import Array, Tree
from factorgraph.messages.elimination import HALF_LOG_TWO_PI
from factorgraph.messages.gaussian import Extent, Gaussian, Root, cleared, stack, total

#: Outputs are revisited until none moves by this many standard deviations, at most so many times.
SETTLED, MOST_SWEEPS = 0.02, 12
#: An output is left as it is if its own term is all but this share of what is known about it.
ALONE = 1e-9
#: What stands in for a precision that would be none, or less, is this share of the others.
FAINT = 1e-6

#: ``match(numbers, mean, variance, flat, ahead)`` multiplies a belief about one output by its
#: term. It returns the log mass, the change in the mean, and the new variance.
Match = Callable[[Tree, Array, Array, Array, Tree], tuple[Array, Array, Array]]


class Reweighted(NamedTuple):
    """The `belief` about some sources end to end, once a factor of mass `log_mass` is applied.

    `resolved` counts the flat entries that the factor has fixed.
    """

    log_mass: Array
    belief: Root
    resolved: Array

    def moved(self, vector: Gaussian, of: Gaussian, source: Hashable) -> Gaussian:
        """Return a vector under this belief about the sources `of` another, which get one name."""
        if not vector.roots.keys() & of.roots.keys():
            return vector

        def rows(roots: dict[Hashable, Array]) -> Array:
            blank = {s: np.zeros((root.shape[-2], vector.size)) for s, root in of.roots.items()}
            return linalg.join([roots.get(s, zeros) for s, zeros in blank.items()], -2, 2)

        def others(parts: dict[Hashable, Array]) -> dict[Hashable, Array]:
            return {s: part for s, part in parts.items() if s not in of.roots}

        (shift, G, flat), R, E = self.belief, rows(vector.roots), rows(vector.extent.roots)
        sizes = others(vector.extent.roots) | {source: abs(G) @ E}
        spread = total([size.sum(-2) for size in sizes.values()], None)
        return Gaussian(
            vector.mean + np.vecmat(shift, R),
            others(vector.roots) | {source: G @ R},
            Extent(vector.extent.mean + np.vecmat(abs(shift), E), sizes, spread),
            others(vector.flat) | ({} if flat is None else {source: flat}),
        )


class GaussianSite(NamedTuple):
    """The Gaussian that stands for an output's term: its log's value and derivatives `at` x."""

    at: Array
    value: Array
    slope: Array
    precision: Array

    @classmethod
    def normal(cls, variance: Array) -> "GaussianSite":
        """Return the density of a zero-mean Gaussian."""
        return cls(0.0, -0.5 * np.log(variance) - HALF_LOG_TWO_PI, 0.0, 1 / variance)


class Ahead(NamedTuple):
    """What later readings say about an output: a log likelihood's derivatives `at` some value.

    That is the smoothed mean, and `spread` the variance. While `matching` is zero, terms with heavy
    tails are only given weights by those two.
    """

    at: Array
    spread: Array
    slope: Array
    precision: Array
    matching: Array = 1.0


def marginals(vector: Gaussian | Array) -> tuple[Array, Array]:
    """Return the mean and the variance of each component. That of an array is the number 0."""
    if not isinstance(vector, Gaussian):
        return vector, 0.0
    squares = [(root * root).sum(-2) for root in vector.roots.values()]
    return vector.mean, sum(squares, np.zeros(vector.size))


def sources_of(vector: Gaussian) -> Gaussian:
    """Return the sources behind a vector, end to end, as a vector in their own right."""
    sizes = {source: root.shape[-2] for source, root in vector.roots.items()}
    return stack([Root(np.zeros(k), np.eye(k), vector.flat.get(s)).on(s) for s, k in sizes.items()])


def one_at_a_time(
    outputs: Gaussian,
    match: Match,
    numbers: Tree,
    seen: Array,
    sites: GaussianSite | None = None,
    ahead: Ahead | None = None,
    first: Array = None,
    sweeps: int = MOST_SWEEPS,
) -> Reweighted:
    """Multiply a belief by a term for each of some outputs, by expectation propagation.

    Parameters
    ----------
    outputs
        (..., p).
    match, numbers
        The terms. The arrays of `numbers` are (..., p), and `match` gets them as (...).
    seen
        (..., p): which outputs have a term.
    sites
        Gaussians (..., p) that the belief includes already in place of the terms.
    ahead
        (..., p). Moments are matched under this as well, and it is then divided out again.
    first, sweeps
        (..., p): which outputs the first sweep takes, if not all. And the most sweeps.
    """
    R, E, flat = outputs.rows()
    given = [outputs.mean, R[..., 0, :], seen, flat, *tree.leaves(numbers)]
    (k, p), shapes = R.shape[-2:], [np.shape(x)[:-1] for x in given]
    lead = np.broadcast_shapes(*shapes)

    def by_output(x: Array) -> Array:
        return np.moveaxis(np.broadcast_to(x, (*lead, p)), -1, 0)

    each = tree.apply(by_output, (outputs.mean, numbers, seen, ahead, first))
    columns = np.moveaxis(R, -1, 0), np.moveaxis(E, -1, 0)

    def sweep(number: Array, state: tuple[Tree, ...]) -> tuple[Tree, ...]:
        def step(i: Array, carry: Tree) -> tuple[Tree, GaussianSite]:
            (column, extent), (offset, own, read, later, early), site = tree.apply(
                lambda x: entry(x, i), (columns, each, state[1])
            )
            read = read if early is None else read & (early | (number > 0))
            found, site, change = _update(
                carry[0], match, column, extent, offset, own, read, later, site
            )
            return (found, np.maximum(carry[1], change.max())), site

        (found, change), new = scan(p, step, (state[0], np.zeros(())))
        return found, new, np.where(number == 0, 1.0, change)

    belief = Root(np.zeros((*lead, k)), np.broadcast_to(np.eye(k), (*lead, k, k)))
    if outputs.flat:
        belief = belief._replace(flat=np.broadcast_to(flat, (*lead, k)))
    start = Reweighted(np.zeros(lead), belief, np.zeros(lead, int))
    state = start, tree.apply(by_output, sites or GaussianSite(0.0, 0.0, 0.0, 0.0)), np.zeros(())
    if p == 1 or sweeps == 1:
        return sweep(0, state)[0]
    return loop(sweeps, sweep, state, until=lambda state: state[2] < SETTLED)[0]


def _update(
    before: Reweighted,
    match: Match,
    column: Array,
    extent: Array,
    offset: Array,
    numbers: Tree,
    seen: Array,
    ahead: Ahead | None,
    site: GaussianSite,
) -> tuple[Reweighted, GaussianSite, Array]:
    """Replace one output's site. Also return how far the output moved, or one for a first site."""
    shift, G, flat = before.belief
    r: Array = np.matvec(G, column)
    mean = offset + np.vecdot(shift, column)
    free: Array = np.False_
    if flat is not None:
        r = np.where(flat, cleared(r, 1e2 * np.matvec(abs(G), extent)), r)
        along = np.where(flat, abs(r), 0.0)
        free = seen & (along.max(-1) > 0)
        pivot = free[..., None] & (np.arange(r.shape[-1]) == np.argmax(along, -1)[..., None])
    variance = np.maximum(np.vecdot(r, r), 1e-20 * mean * mean + 1e-200)
    # The cavity is the belief without the site.
    gap, share = mean - site.at, 1 - site.precision * variance
    used = seen & (share > ALONE)
    if ahead is not None:
        used = used | (seen & (abs(share) <= ALONE) & (ahead.precision * variance > FAINT))
        share = np.where(abs(share) <= ALONE, FAINT, share)
        ahead = Ahead._make([*(np.where(used, x, 0.0) for x in ahead[:-1]), ahead.matching])
    share, pull = np.where(used, share, 1.0), site.precision * gap - site.slope
    wide = np.where(used, variance / share, 1e-200)
    log_mass, moved, left = match(
        numbers, np.where(used, mean + pull * wide, 0.0), wide, free, ahead
    )
    change, shrink = np.where(used, pull * wide + moved, 0.0), np.where(used, left / variance, 1.0)
    gained = log_mass - site.value - gap * (site.slope - 0.5 * site.precision * gap)
    gained = gained + 0.5 * (pull * pull * wide - np.log(share))
    precision = np.where(free, 0.0, 1 / wide)
    ratio = np.where(free, 0.5 / np.pi, wide) / left
    value = log_mass + 0.5 * (np.log(ratio) + moved * moved * precision)
    new = GaussianSite(mean + change, value, moved * precision, 1 / left - precision)
    gain, towards = np.vecmat(r, G) / variance[..., None], (np.sqrt(shrink) - 1)[..., None] * r
    resolved = before.resolved
    if flat is not None:  # the output takes the place of the flat entry that it depends on most
        slope = np.where(free, np.where(pivot, r, 0.0).sum(-1), 1.0)
        gain = np.where(free[..., None], np.vecmat(1.0 * pivot, G) / slope[..., None], gain)
        towards = np.where(free[..., None], np.sqrt(left)[..., None] * pivot - r, towards)
        gained, flat, resolved = gained - np.log(abs(slope)), flat & ~pivot, resolved + free
    step = linalg.outer(towards, gain)
    root = G + step
    if flat is not None:
        root = np.where(flat[..., None], cleared(root, abs(G) + abs(step)), root)
        root = np.where(pivot[..., None], np.sqrt(left)[..., None, None] * gain[..., None, :], root)
    belief = Root(shift + change[..., None] * gain, root, flat)
    after = Reweighted(before.log_mass + np.where(used, gained, 0.0), belief, resolved)
    distance = np.maximum(abs(change) / np.sqrt(left), abs(shrink - 1))
    distance = np.where(used, np.where(site.value == 0, 1.0, distance), 0.0)
    return after, tree.apply(lambda a, b: np.where(used, a, b), new, site), distance
