"""The start of a chain that has been running for ever."""

import copy
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from factorgraph.errors import GraphError
from factorgraph.expressions import Affine, Coefficient, Operation, Term, affine, applied, select
from factorgraph.expressions import stationarity as settled
from factorgraph.expressions.matrices import include, is_zero, product, square_matrix, term_matrix
from factorgraph.factor import Factor
from factorgraph.nodes.categorical import Categorical
from factorgraph.nodes.normal import Normal
from factorgraph.variables import TIME, Ref, Variable

#: The most joint states that the first steps of discrete chains may have.
MOST_STATES = 2048

#: A sum of matrices times columns, by column. That is a variable and a lag or a step; a variable
#: that is held at one value, and None; or `ONE`.
Row = dict[Any, Any]
#: The column of a constant offset.
ONE = (None, None)


class Stationary(Factor):
    """Starts chains, with all their lags, in the stationary distribution of their dynamics.

    It takes the place of a prior on the first steps, and follows the parameters of the dynamics. So
    a fit keeps those stable.

    Parameters
    ----------
    variables
        Variables over time: real ones that a `Normal` or an affine `SDE` defines, or discrete ones
        that a `Categorical` does. Whatever chains those factors read are started with them. Inputs
        count as held at their first values.

    Examples
    --------
    >>> import factorgraph as fg
    >>> g = fg.Graph()
    >>> x = g.real("x", over="time")
    >>> _ = g.add(Stationary(x), Normal(x, 0.6 * x.prev, cov=1.0))
    >>> fg.infer(g, sizes={"time": 2})["x"].var.values.ravel()
    array([1.5625, 1.5625])
    """

    def __init__(self, *variables: Variable) -> None:
        for each in variables or [None]:
            timed = isinstance(each, Variable) and TIME in each.over
            if not timed or getattr(each, "kind", None) == "input":
                raise GraphError(
                    f"Stationary takes whole variables over time, real or discrete, not {each!r}."
                )
        super().__init__(**{f"chain{i}": each for i, each in enumerate(variables)})

    def written_out(self, factors: Sequence[Factor]) -> list[Factor]:
        """Return the distribution of each step that the dynamics do not reach.

        Chains that share a parent start together, which the first of these nodes sees to.
        """
        nodes = [each for each in factors if isinstance(each, Stationary)]
        groups: list[dict[Variable, Factor]] = []
        for variable in (ref for node in nodes for ref in node.ports.values()):
            group = _dynamics(variable, factors)
            shared = [other for other in groups if other.keys() & group.keys()]
            groups = [other for other in groups if other.keys().isdisjoint(group)]
            groups.append({v: factor for each in (*shared, group) for v, factor in each.items()})
        found = []
        for group in groups:
            if next(n for n in nodes if group.keys() & n.ports.values()) is self:
                real = next(iter(group)).kind == "real"
                found += (_real_start if real else _discrete_start)(_parents_first(group))
        return found


def _moves(ref: Ref) -> bool:
    return TIME in ref.free and ref.variable.kind != "input"


def _own(factor: Factor) -> Any:
    """Return the reference that a factor is about: its child, or the first term of that."""
    if isinstance(factor, Normal) and not factor.ports["out"].terms[0].operations:
        return factor.ports["out"].terms[0].source
    return factor.defines


def _dynamics(first: Variable, factors: Sequence[Factor]) -> dict[Variable, Factor]:
    """Return the factor that defines a variable, and those of all the chains that it follows."""
    found: dict[Variable, Factor] = {}
    pending, kind = [first], Normal if first.kind == "real" else Categorical
    for variable in pending:
        own = [f for f in factors if getattr(_own(f), "variable", None) is variable]
        if started := [f for f in own if _own(f).step is not None and f.defines is not None]:
            raise GraphError(f"{started[0]} starts {variable} already. Keep one of the two.")
        own = [f for f in own if f.defines is not None] or own or _by_components(variable, factors)
        if len(own) != 1 or not isinstance(own[0], kind) or getattr(_own(own[0]), "delay", True):
            raise GraphError(
                f"the stationary distribution of {variable} needs one {kind.__name__} that defines "
                f"the whole of it at each step, and there is {own or 'none'}."
            )
        factor = own[0]
        if factor.continuous and variable is first:
            alone = all(ref.variable is first for ref in factor.refs if _moves(ref))
            factor = factor.at_even_steps() if alone else factor  # type: ignore[union-attr]
        found[variable] = factor
        changing = [
            *factor.varying,
            *(x for x in factor.refs if x.picks or x.step or x.variable.kind == "random"),
            *(x for x in factor.refs if _moves(x) and x.variable.kind != first.kind),
            *(x for x in _gains(factor) if TIME in x.values.dims),
        ]
        if changing:
            raise GraphError(
                f"{factor} changes with {changing[0]}, so {variable} has no stationary "
                "distribution of this kind. Give its first step a prior of its own."
            )
        parents = dict.fromkeys(ref.variable for ref in factor.refs if _moves(ref))
        pending += [each for each in parents if each not in pending]
    return found


def _by_components(variable: Variable, factors: Sequence[Factor]) -> list[Factor]:
    """Return one factor for those that each define some components, if they make up the whole."""
    parts: dict[Factor, np.ndarray] = {}
    for factor in (each for each in factors if isinstance(each, Normal)):
        (operations, source), *others = factor.ports["out"].terms
        if source is variable and not others and [x.kind for x in operations] == ["[]"]:
            parts[factor] = np.eye(variable.size)[:, operations[0].by]
    whole = parts and (np.hstack([*parts.values()]).sum(1) == 1).all()
    if not whole or len({*map(_lag, parts)}) > 1 or any(factor.varying for factor in parts):
        return [*parts]
    terms = [
        Term((*term.operations, Operation("@", Coefficient(E).resolved(()))), term.source)
        for factor, E in parts.items()
        for term in factor.ports["mean"].terms
    ]
    covs = [E @ square_matrix(f.ports["cov"], E.shape[1]) @ E.T for f, E in parts.items()]
    cov = functools.reduce(np.add, covs).resolved((TIME, *variable.over))
    joined = copy.copy(next(iter(parts)))
    joined.ports = {"out": affine(variable), "mean": Affine(tuple(terms)), "cov": cov}
    return [joined]


def _gains(factor: Factor) -> list[Coefficient]:
    """Return a factor's arrays, but for those that only make its offset."""
    if factor.varying or not isinstance(factor, Normal):
        return factor.coefficients
    terms = (*factor.ports["out"].terms, *factor.ports["mean"].terms)
    moving = (term for term in terms if isinstance(term.source, Ref) and _moves(term.source))
    slopes = [by for term in moving for kind, by in term.operations if kind != "[]"]
    return [factor.ports["cov"], *slopes]


def _parents_first(group: dict[Variable, Factor]) -> dict[Variable, Factor]:
    found: dict[Variable, Factor] = {}
    while left := [v for v in group if v not in found]:
        for variable in left:
            now = [x.variable for x in group[variable].refs if _moves(x) and not x.delay]
            if now.count(variable) == 1 and {*now} - {variable} <= found.keys():
                found[variable] = group[variable]
        if not found.keys() & left:
            raise GraphError(f"{left} read each other within one step. Solve them for one of them.")
    return found


def _lag(factor: Factor) -> int:
    return max(ref.delay for ref in factor.refs)


def _discrete_start(group: dict[Variable, Factor]) -> list[Factor]:
    """Find the stationary joint of a window of steps, and take it apart into conditionals."""
    lag, width = max(map(_lag, group.values())), math.prod(v.size for v in group)
    if not lag:
        return []
    if (n := width**lag) > MOST_STATES:
        raise GraphError(
            f"{list(group)} and their lags have {n:,} joint states, and the limit is "
            f"{MOST_STATES:,}. Give the first steps a distribution of their own."
        )
    refs = [ref for factor in group.values() for ref in factor.refs if not _moves(ref)]
    held = [*dict.fromkeys(ref.variable for ref in refs)]
    axes = [*held, *(v.lag(k) for k in range(lag, -1, -1) for v in group)]
    table = Coefficient(np.ones([ref.variable.size for ref in axes]), axes)
    for variable, factor in group.items():
        probs = factor.ports["probs"].like(factor.ports["probs"].source)
        probs.selectors += (variable,)
        table = applied(np.multiply, table, probs)
    P = Coefficient(table.source, held).reshape(n, width)
    if lag > 1:  # a window moves to one that starts as it ends
        rows, columns = np.indices((n, n), sparse=True)
        P = P[rows, columns % width] * (rows % (n // width) == columns // width)
    joint, found = applied(settled.stationary_probabilities, P), list[Factor]()
    slots = [(v, t) for t in range(lag) for v in group]
    for i, (variable, t) in enumerate(slots):
        if t < _lag(group[variable]):
            sizes = [v.size for v, _ in slots[: i + 1]]
            rest = n // math.prod(sizes)
            probs = (
                (joint.reshape(*sizes, rest) @ np.ones(rest)) if rest > 1 else joint.reshape(*sizes)
            )
            if i:  # after states that cannot occur, anything will do
                probs = probs + np.finfo(float).tiny * np.equal(probs @ np.ones((sizes[-1], 1)), 0)
                probs = select(
                    probs / (probs @ np.ones((sizes[-1], 1))), *(v.at(time=k) for v, k in slots[:i])
                )
            found.append(Categorical(variable.at(time=t), probs))
    return found


def _real_start(group: dict[Variable, Factor]) -> list[Factor]:
    """Write each early step as its own equation, with what it owes to earlier times as noise.

    Let z hold the steps before the first. It moves by ``z = F z + c + N(0, W)``, so it has the
    stationary mean m and covariance P. An early step lacks the terms ``B z`` of its equation. With
    its own noise those are jointly Gaussian, and each is regressed on the ones before it.
    """
    equations = {variable: _equation(variable, factor) for variable, factor in group.items()}
    lags = [key for row in equations.values() for key in row if key[0] in group and key[1]]
    depth = {v: max([0, *(k for u, k in lags if u is v)]) for v in group}
    past = [(v, k) for v in group for k in range(1, depth[v] + 1)]
    early = [(v, t) for t in range(max(map(_lag, group.values()))) for v in group]
    early = [(v, t) for v, t in early if t < _lag(group[v])]
    rows = [_shifted(equations[v], t, group) for v, t in early]
    covs = [group[v].ports["cov"] for v, _ in early]
    if past:
        B = _blocks([{(u, -k): M for (u, k), M in row.items() if k} for row in rows], early, past)
        F, W, offsets = _transition(group, equations, past)
        if len(group) == len(past) == 1:  # the first step is a z itself
            cov = applied(settled.semidefinite_covariance, F, W)
        else:
            P = applied(settled.stationary_covariance, F, W)
            cov = applied(settled.mapped_covariance, B, P)
            if not all(map(is_zero, covs)):
                pairs = zip(early, covs, strict=True)
                noise = [{key: square_matrix(Q, key[0].size)} for key, Q in pairs]
                cov = applied(np.add, cov, _blocks(noise, early, early))
        rows = [{key: M for key, M in row.items() if (key[1] or 0) >= 0} for row in rows]
        for key, c in offsets.items():
            mean = product(B, applied(settled.stationary_mean, F, c))
            for row, part in zip(rows, _spans(early), strict=True):
                include(row, key, mean[part])
        rows, covs = _regressed(rows, cov, early, group) if len(early) > 1 else (rows, [cov])
    return [
        Normal(v.at(time=t), sum(_term(key, M) for key, M in row.items()), cov)
        for (v, t), row, cov in zip(early, rows, covs, strict=True)
    ]


def _equation(variable: Variable, factor: Factor) -> Row:
    """Return the mean of a variable, by its parents' lags."""
    row: Row = {}
    _, *moved = factor.ports["out"].terms
    for sign, terms in ((1.0, factor.ports["mean"].terms), (-1.0, moved)):
        for term in (term for term in terms if not is_zero(term.source)):
            ref, M = term.source, term_matrix(term, variable.size)
            key = ONE if ref.is_array else (ref.variable, ref.delay if TIME in ref.free else None)
            include(row, key, M if sign > 0 else applied(np.negative, M))
    return row


def _shifted(equation: Row, t: int, group: Iterable[Variable]) -> Row:
    """Return an equation at step t, by the steps that it reads. Earlier inputs are the first."""
    row: Row = {}
    for (v, k), M in equation.items():
        include(row, (v, None if k is None or (k >= t and v not in group) else t - k), M)
    return row


def _transition(
    group: dict[Variable, Factor], equations: dict[Variable, Row], past: list[Any]
) -> tuple[Any, Any, Row]:
    """Return F, W and the offset for each held column."""
    solved: dict[Variable, Row] = {}
    for v, equation in equations.items():
        solved[v] = row = {} if is_zero(group[v].ports["cov"]) else {(v, 0): np.eye(v.size)}
        for (u, k), M in equation.items():
            if u in group and not k:
                for key, inner in solved[u].items():
                    include(row, key, product(M, inner))
            else:
                include(row, (u, k if u in group else None), M)
    rows = [solved[v] if k == 1 else {(v, k - 1): np.eye(v.size)} for v, k in past]
    total: Row = {}
    columns = dict.fromkeys(key for row in rows for key in row)
    for v in (v for v in group if (v, 0) in columns):
        H, Q = _blocks(rows, past, [(v, 0)]), group[v].ports["cov"]
        include(total, ONE, product(product(H, square_matrix(Q, v.size)), H.T))
    offsets = {key: _blocks(rows, past, [key]) for key in columns if key[1] is None}
    W = total[ONE] if total else np.zeros((sum(map(_size, past)),) * 2)
    return _blocks(rows, past, past), W, offsets


def _regressed(
    rows: list[Row], cov: Any, early: list[Any], group: dict[Variable, Factor]
) -> tuple[list[Row], list[Any]]:
    """Return the mean and the covariance of each early step, given those before it."""
    columns = [*dict.fromkeys([*early, *(key for row in rows for key in row)])]
    K = _blocks(rows, early, columns)
    own = _blocks([{key: np.eye(key[0].size)} for key in early], early, columns)
    blocks = np.repeat(np.arange(len(early), dtype=float), [v.size for v, _ in early])
    both = applied(settled.regressions, cov, blocks)
    means = applied(np.add, K, product(both[0], applied(np.subtract, own, K)))
    spans, found, read = dict(zip(columns, _spans(columns), strict=True)), [], Row()
    for key, row in zip(early, rows, strict=True):
        read |= row
        found.append({other: means[spans[key], spans[other]] for other in read})
        read[key] = None
    return found, [both[1, spans[key], spans[key]] for key in early]


def _term(key: Any, M: Any) -> Any:
    variable, t = key
    if variable is None:
        return Coefficient(M)[:, 0] if isinstance(M, np.ndarray) else M[:, 0]
    return M @ (variable.at(time=t or 0) if TIME in variable.over else variable)


def _size(key: Any) -> int:
    return 1 if key[0] is None else key[0].size


def _spans(keys: Sequence[Any]) -> list[slice]:
    ends = np.cumsum([0, *map(_size, keys)]).tolist()
    return [*map(slice, ends, ends[1:])]


def _blocks(rows: Sequence[Row], down: Sequence[Any], across: Sequence[Any]) -> Any:
    """Return some rows as one matrix, with zeros for the columns that each lacks."""
    blocks = [
        [row[key] if key in row else np.zeros((_size(own), _size(key))) for key in across]
        for row, own in zip(rows, down, strict=True)
    ]
    return blocks[0][0] if len(down) == len(across) == 1 else np.block(blocks)
