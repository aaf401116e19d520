"""Whether any values meet all of a graph's inequalities, relations without noise, and data.

Gaussian messages cannot tell, since each leaves some weight everywhere. By Motzkin's theorem there
are none just if some weighted sum of the rows reads ``0 > 0`` or worse; a linear program finds it.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.errors import ImpossibleEvidenceError, abridged
from factorgraph.layout.flat.graph import Flat
from factorgraph.layout.flat.linear import residual
from factorgraph.layout.flat.sites import batch_place

#: Rows that some variable can always meet are set aside, in up to so many rounds.
ROUNDS = 8
#: The rows of a contradiction must cancel to this share of their terms.
CANCELS = 1e-11
#: A margin of this share of the largest is far beyond the solver's tolerance.
ROOM, TIGHT = 1e-6, {"primal_feasibility_tolerance": 1e-10}
#: So many of each factor's instances are tried first, since a long proof is slow to find.
EARLY = (512, 4096)


class ConstraintRows(NamedTuple):
    """``matrix @ cells + offset`` is positive where `strict`, and otherwise zero.

    `source` (rows, 3) gives each row's group, instance and member of the batch.
    """

    matrix: Any
    offset: np.ndarray
    strict: np.ndarray
    source: np.ndarray


def require_feasible(problem: Problem) -> None:
    """Raise `ImpossibleEvidenceError` if the hard constraints contradict each other or the data.

    Those that an unknown mode selects are left out, since another state might meet them.
    """
    template, key = problem.template, ("feasible", problem.form, *problem.axes.sizes.items())
    if problem.numbers:
        _checked(problem)
        return
    verdict: dict[str, bool] = template.bound(key, dict)
    if verdict.get("reads data", True):
        verdict["reads data"] = _checked(problem)


def _checked(problem: Problem) -> bool:
    """Raise for a contradiction, and tell whether other data could make one."""
    flat = Flat.of(problem)
    readings, states = flat.sites.readings(problem), flat.sites.states(problem)
    parts = [*_rows(flat, problem, states, readings.size)]
    observed = flat.sites.mask(problem.values)
    switched = any(
        observed[group.sites][:, list(group.discrete)].any()
        for group in flat.groups
        if group.factor.positive or group.factor.linear
    )
    if not parts:
        return switched
    matrices, *others = zip(*parts, strict=True)
    matrix, (offset, strict, source) = sparse.vstack(matrices, "csr"), map(np.concatenate, others)
    known, values = ~np.isnan(readings.ravel()), np.nan_to_num(readings.ravel())
    extent = abs(offset) + abs(matrix) @ abs(values)
    rows = ConstraintRows(matrix[:, ~known], offset + matrix @ values, strict, source)
    for count in (*(n for n in EARLY if n < source[:, 1].max()), np.inf):
        chosen = _contradiction(rows, extent, np.flatnonzero(source[:, 1] < count))
        if not len(chosen):
            continue
        names = list(dict.fromkeys(str(flat.groups[g].origin(i)) for g, i, _ in source[chosen]))
        sites = dict.fromkeys(s for g, i, _ in source[chosen[:6]] for s in flat.groups[g].sites[i])
        raise ImpossibleEvidenceError(
            f"The constraints are impossible{batch_place(problem, source[chosen[0], 2])}: no "
            f"values of {', '.join(map(flat.sites.name, sites))}{', ...' * (len(chosen) > 6)} meet "
            f"{abridged(names, 6)} together. Check them and the "
            "data, or soften one with noise, as Probit does."
        )
    with_data = np.repeat(observed, np.where(flat.sites.discrete, 0, flat.sites.size))
    return switched or bool(with_data[matrix.indices % len(with_data)].any())


def _rows(flat: Flat, problem: Problem, states: np.ndarray, cells: int) -> Iterator[ConstraintRows]:
    for number, group in enumerate(flat.groups):
        factor, modes = group.factor, np.flatnonzero(group.discrete).tolist()
        if all(group.discrete) or not (
            factor.positive or (factor.linear and not factor.scheduling)
        ):
            continue
        members, instances = np.nonzero((states[:, group.sites[:, modes]] >= 0).all(-1))
        if not len(members):
            continue
        known = {c: states[members, group.sites[instances, c]] for c in modes}
        numbers = [x if len(x) == 1 else x[instances] for x in group.numbers(problem)]
        slopes, offset, root = residual(group, numbers, known)
        if not factor.positive:
            slopes, offset = _without_noise(slopes, offset, root)
            if not slopes.any():
                continue
        reals = (group.sites[instances, c] for c in range(len(group.sizes)) if c not in modes)
        places = np.hstack([*map(flat.sites.cells_at, reals)]) + members[:, None] * flat.sites.cells
        slopes = np.broadcast_to(slopes, (len(members), *slopes.shape[1:]))
        lanes, parts = np.nonzero(slopes.any(-1) | bool(factor.positive))
        starts = np.arange(len(lanes) + 1) * places.shape[1]
        entries = slopes[lanes, parts].ravel(), places[lanes].ravel(), starts
        matrix = sparse.csr_array(entries, (len(lanes), cells))
        matrix.eliminate_zeros()
        yield ConstraintRows(
            matrix,
            np.broadcast_to(offset, slopes.shape[:2])[lanes, parts],
            np.full(len(lanes), bool(factor.positive)),
            np.stack([np.full(len(lanes), number), instances[lanes], members[lanes]], 1),
        )


def _without_noise(slopes: np.ndarray, offset: np.ndarray, root: np.ndarray) -> tuple[Any, Any]:
    """Return the slopes and offsets of the combinations of a `Residual` that are free of noise."""
    with np.errstate(all="ignore"):
        U = linalg.cholesky(root.mT @ root)
        free = np.where(linalg.diagonal(U)[..., None] == 0, linalg.upper_inverse(U).mT, 0.0)
    return free @ slopes, np.matvec(free, offset)


def _contradiction(rows: ConstraintRows, extent: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the numbers of some rows, `among` others, that cannot all hold; or none."""
    kept = _entangled(rows, among)
    strict = rows.strict[kept]
    if not strict.any():
        return kept[:0]
    from scipy.optimize import linprog
    from scipy.sparse.linalg import lsqr

    A, scale = rows.matrix[kept], np.ones(len(kept))
    A = A[:, np.unique(A.indices)]
    for _ in range(4 * bool(A.nnz)):  # so that units do not matter
        A = A @ sparse.diags_array(abs(A).max(0).toarray().ravel() ** -0.5)
        sizes = abs(A).max(1).toarray().ravel()
        by = np.where(sizes > 0, sizes, 1.0) ** -0.5
        A, scale = sparse.diags_array(by) @ A, scale * by
    offset = rows.offset[kept] * scale
    centred = offset - A @ lsqr(A, offset, atol=0, btol=0, iter_lim=50)[0] if A.nnz else offset
    extent = extent[kept] * scale
    centred = centred / (max(abs(centred).max(), linalg.ROUND_OFF * extent.max() / ROOM) or 1.0)
    # Values with a little room to spare are far quicker to find than the weights of the rows.
    sides = -A[strict], centred[strict] - ROOM, A[~strict], -centred[~strict]
    if A.nnz and linprog(np.zeros(A.shape[1]), *sides, (None, None), options=TIGHT).success:
        return kept[:0]
    found = linprog(
        centred,
        A_eq=sparse.vstack([A.T, sparse.csr_array(1.0 * strict[None])]),
        b_eq=np.r_[np.zeros(A.shape[1]), 1.0],
        bounds=np.c_[np.where(strict, 0.0, -np.inf), np.full(len(kept), np.inf)],
    )
    if not found.success:
        return kept[:0]
    weights = np.where(abs(found.x) > 1e-14 * abs(found.x).max(), found.x, 0.0)
    cancels = (abs(weights @ A) <= CANCELS * (abs(weights) @ abs(A))).all()
    slack = 4 * np.finfo(float).eps * abs(weights) @ extent
    return kept[weights != 0] if cancels and weights @ offset <= slack else kept[:0]


def _entangled(rows: ConstraintRows, kept: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows that are left once the plainly harmless are set aside."""
    for _ in range(ROUNDS):
        A, strict, offset = rows.matrix[kept].tocoo(), rows.strict[kept], rows.offset[kept]
        row, column, n = A.row, A.col, A.shape[1]
        terms, mentions = np.bincount(row, minlength=len(kept)), np.bincount(column, minlength=n)
        # A variable is safe if its bounds leave room. A row with others may bound it anywhere.
        bound = np.where(terms[row] == 1, -offset[row] / A.data, np.copysign(1e300, A.data))
        lower, upper = np.full(n, -np.inf), np.full(n, np.inf)
        for ends, better, side in ((lower, np.maximum, 1), (upper, np.minimum, -1)):
            own = (side * A.data > 0) | ~strict[row]
            better.at(ends, column[own], np.where(strict[row], bound, side * 1e300)[own])
        safe = (lower < upper) | (mentions == 1)
        harmless = (np.bincount(row, safe[column], len(kept)) > 0) | (
            (terms == 0) & ((offset > 0) | ~strict)
        )
        if not harmless.any():
            break
        kept = kept[~harmless]
    return kept
