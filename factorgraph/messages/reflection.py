"""Triangularising roots by reflections: slow, but right for flat, singular and graded input."""

from typing import NamedTuple

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.control import cond, scan
from factorgraph.engine.linalg import outer, pick
from factorgraph.engine.tree import Array
from factorgraph.messages.gaussian import cleared

#: Flat rows are cleared this much more readily: one that is kept by mistake counts for everything.
FLAT_MARGIN = 100.0
#: A reading that sees a flat row by less than this share of its terms may be seeing only drift.
DOUBTFUL = 1e-9
#: With this many columns, Cholesky's method may finish once the flat rows are gone...
MANY_COLUMNS = 24
#: ...if that leaves every variance this share of what it was.
STURDY = 1e-4


class Triangle(NamedTuple):
    """The result of `triangularise`.

    `rows` (..., n, m) has in row j the source that column j brings in, or zeros if it brings none,
    and `flat` marks the flat ones. It is upper triangular but for the flat rows of unobserved
    columns; see `Root`. `rest` is what remains of the old rows, of which the `spent` ones are zero.
    `doubtful` tells whether a reading saw a flat direction so faintly that round-off would spoil
    the result, or may be all it saw.
    """

    rows: Array
    flat: Array
    rest: Array
    doubtful: Array
    spent: Array


class _Eliminated(NamedTuple):
    """A `Triangle` in the making."""

    rows: Array
    extent: Array
    spent: Array
    turns: Array  # at which each column was eliminated, or -1
    flat: Array
    doubtful: Array
    column: Array  # the next
    handed: Array  # whether `_finished` may take over


def triangularise(
    rows: Array, extent: Array, n: int, flat: Array = None, readings: int = 0
) -> Triangle:
    """Change the sources so that each of the first n columns brings in at most one new one.

    `rows` (..., k, m) has a row for each source, `extent` their sizes before any cancellation and
    `flat` (..., k) the flat ones, if there can be any. The first `readings` columns are observed.

    Proper rows are reflected, which keeps their sources standard normal. Flat rows are eliminated,
    which keeps their zeros. After the readings they go first, by complete pivoting: a small pivot
    would magnify their round-off until a later reading took it for a flat direction.
    """
    k, m = rows.shape[-2:]
    mixed, flat = flat is not None, np.zeros(k, bool) if flat is None else flat
    lead = np.broadcast_shapes(rows.shape[:-2], extent.shape[:-2], flat.shape[:-1])
    extent = extent * np.where(flat, FLAT_MARGIN, 1.0)[..., None]
    columns, hands_over = np.arange(m), mixed and not lead and n >= MANY_COLUMNS
    # What a reading sees of a flat row by round-off alone is kept, to steer that row back below.
    spared = flat[..., None] & (columns < readings)

    def tidy(rows: Array, extent: Array) -> Array:
        clean = cleared(rows, extent)
        return np.where(spared, rows, clean) if mixed and readings else clean

    def upcoming(rows: Array, extent: Array, spent: Array) -> Array:
        """Return the next column that is not empty, or n. So the work follows the rank."""
        rows, extent = rows[..., :n], extent[..., :n]
        used = abs(rows).sum(-2 if mixed else tuple(range(rows.ndim - 1))) != 0
        first = np.where(used, columns[:n], n).min(-1)

        def flat_first() -> Array:
            size = abs(np.where(flat[..., None], rows, 0.0))
            sound = (size * (size / (extent + 1e-300))).max(-2)  # large, and not what cancelled
            return np.where((first >= readings) & (sound.max(-1) > 0), np.argmax(sound, -1), first)

        return cond(~(flat & ~spent).any(), lambda: first, flat_first) if mixed else first

    def eliminate(turn: Array, state: _Eliminated) -> tuple[_Eliminated, Array]:
        rows, extent, j = state.rows, state.extent, state.column
        at, here = (columns == j[..., None]) & (columns < n), np.arange(n) == j[..., None]
        raw, terms = (pick(x, np.minimum(j, n - 1)[..., None], -1) for x in (rows, extent))
        raw = np.where(j[..., None] < n, raw, 0.0)
        column = cleared(raw, terms)
        loose = ((column != 0) & flat).any(-1, keepdims=True) if mixed else np.zeros(1, bool)
        v = np.where(flat == loose, column, 0.0) if mixed else column
        size = abs(v) * (1 - 1e-9 * np.arange(k))  # round-off must not choose among equals
        largest, best = size.max(-1, keepdims=True), np.argmax(size, -1)
        found = largest != 0
        v = v / np.where(found, largest, 1.0)
        pivot, top = (np.arange(k) == best[..., None]) & found, pick(v, best, -1)[..., None]
        if mixed:
            v = np.where(loose & ~pivot, 0.0, v)
        # A Householder reflection onto the source with the largest entry.
        length = np.where(found, np.sqrt((v * v).sum(-1, keepdims=True)), 1.0)
        new = np.vecmat(v / length, rows)
        new_extent = (abs(v / length)[..., None] * extent).max(-2)
        share, own = v / (abs(top) + length), np.sign(top) * pick(rows, best, -2)
        widest = np.maximum(new_extent, pick(extent, best, -2))
        reflected, wider = rows - outer(share, new + own), outer(abs(share), widest)
        new = np.where(at, largest * length, cleared(new, new_extent))
        doubtful = state.doubtful
        if mixed:
            # A flat source takes over all that is left of the column. A proper one takes over the
            # drift of the flat rows, which its gain thus damps, unless round-off would fill a zero.
            left = np.where(loose, np.where(pivot, 0.0, column), np.where(flat, raw, 0.0))
            left = np.where(found, left / (largest * length), 0.0)
            faint = ~loose & (left != 0) & (cleared(raw, terms / FLAT_MARGIN) == 0)
            fills = cond(
                ~faint.any(),
                lambda: np.False_,
                lambda: ((rows[..., :n] == 0) & (new[..., None, :n] != 0)).any(-1),
            )
            left = np.where(faint & fills, 0.0, left)
            doubt = abs(left) * np.where(flat == loose, 1.0, 1 / FLAT_MARGIN)
            reflected, wider = (
                reflected - outer(left, new),
                np.maximum(wider, outer(doubt, new_extent)),
            )
        if mixed and readings:
            clear = (flat & (abs(column) * FLAT_MARGIN > DOUBTFUL * terms)).any(-1)
            doubtful = doubtful | ((j < readings) & loose[..., 0] & ~clear)
        extent, spent = np.maximum(extent, wider), state.spent | pivot
        kept = outer(np.where(pivot, 0.0, 1.0), np.where(at, 0.0, 1.0))
        rows = kept * tidy(reflected, extent)
        turns, flat_pivot = np.where(here, turn, state.turns), state.flat | (here & loose)
        following = upcoming(rows, extent, spent)
        after = _Eliminated(rows, extent, spent, turns, flat_pivot, doubtful, following, np.False_)
        if hands_over:
            last = (loose[..., 0] & (following >= readings)).all() & ~(flat & ~spent).any()
            after = after._replace(
                handed=cond(~last, lambda: np.False_, lambda: _finished(after, n)[0])
            )
        return after, new

    rows, extent = (np.broadcast_to(x, (*lead, k, m)) for x in (tidy(rows, extent), extent))
    spent, none = np.zeros((*lead, k), bool), np.zeros((*lead, n), bool)
    if not (k and n):
        return Triangle(np.zeros((*lead, n, m)), none, rows, np.zeros(lead, bool), spent)
    first = upcoming(rows, extent, spent)
    start = _Eliminated(
        rows, extent, spent, np.full((*lead, n), -1), none, np.zeros(lead, bool), first, np.False_
    )
    end, made = scan(n, eliminate, start, lambda state: (state.column == n).all() | state.handed)
    T = pick(np.moveaxis(made, 0, -2)[..., None, :, :], np.maximum(end.turns, 0), -2)
    T = np.where((end.turns >= 0)[..., None], T, 0.0)
    rest = end.rows
    if hands_over:
        more, rest = cond(~end.handed, lambda: (0.0, end.rows), lambda: _finished(end, n)[1:])
        T = T + more
    return Triangle(T, end.flat, rest, end.doubtful, end.spent)


def _finished(state: _Eliminated, n: int) -> tuple[Array, Array, Array]:
    """Eliminate all the columns that are left at once, from rows that are all proper.

    Return whether that is accurate, the triangle's new rows, and the rest of the old ones.
    """
    rows, m = state.rows, state.rows.shape[-1]
    wide = linalg.join([rows[..., :n].mT @ rows, rows[..., :n].mT], -1, 2)
    T = linalg.cholesky(wide, (STURDY * state.extent[..., :n].max(-2)) ** 2 + 1e-280, STURDY)
    accurate = (linalg.diagonal(T) > 0) | (rows[..., :n] == 0).all(-2)
    rest = rows - T[..., m:].mT @ T[..., :m]
    return accurate.all(), T[..., :m], cleared(rest, abs(rows).sum(-2, keepdims=True) * 10)


def after_readings(rows: Array, extent: Array, n: int, readings: int) -> tuple[Array, Triangle]:
    """As `triangularise` for one matrix without flat rows, but reflect for the readings only.

    The rows that are left serve as they are, if no more of them reach the other columns below n
    than there are such columns. The first result tells whether that is so.
    """
    read = triangularise(rows, extent, readings)
    # Going by extents, which never cancel, the forward and the backward pass choose alike.
    left = (extent[:, :n].sum(-1) != 0) & ~read.spent
    places = np.where(np.tri(len(left), k=-1, dtype=bool), 1.0 * left, 0.0).sum(-1)
    chosen = np.where(left & (places == np.arange(n - readings)[:, None]), 1.0, 0.0)
    T = linalg.join([read.rows, chosen @ read.rest], -2, 2)
    rest = np.where(left[:, None], 0.0, read.rest)
    return left.sum() <= n - readings, Triangle(
        T, np.zeros(n, bool), rest, np.False_, read.spent | left
    )


def flat_lengths(root: Array, flat: Array) -> Array:
    """Return what to divide the rows of a root by, so that its flat ones span unit volume.

    A flat source then has density 1 on its directions, whichever columns were its pivots.
    """
    pivots = np.where(flat, linalg.diagonal(root), 1.0)
    unit = np.where(flat[..., None], root / pivots[..., None], 0.0)
    heights = linalg.diagonal(linalg.cholesky(unit @ unit.mT))
    return pivots * np.where(heights > 0, heights, 1.0)
