"""The classic state-space models, each a few lines of graph.

Any array may be a `fg.Parameter`. The variables are over time and are named ``x`` (real state),
``s`` (mode), ``u`` (input) and ``y`` (reading). Where `A`, `B`, `C`, `P`, `means` or `emissions`
has labels, they name the components and the states.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from factorgraph.errors import GraphError
from factorgraph.expressions import Expression, array, select
from factorgraph.graph import Graph
from factorgraph.indexes.matching import counts
from factorgraph.nodes import Categorical, Normal
from factorgraph.variables import TIME, Variable

Names = Sequence[Hashable] | None


def linear_gaussian(
    A: Any,
    Q: Any,
    C: Any,
    R: Any,
    *,
    B: Any = None,
    D: Any = None,
    mean: Any = 0.0,
    cov: Any = None,
    names: Names = None,
    step: Any = None,
) -> Graph:
    """Return ``x = A x.prev + B u.prev + N(0, Q)``, read as ``y = C x + D u + N(0, R)``.

    Parameters
    ----------
    A, Q, C, R, B, D
        The matrices. Without `B` or the feedthrough `D` there is no input.
    mean, cov
        The prior of the first state; flat without `cov`.
    names
        Names for the state's components.
    step
        What one step of time is, as for `Graph`.
    """
    return _linear(Graph(step=step), array, A, Q, C, R, B, D, None, mean, cov, names)


def hidden_markov(
    start: Any,
    P: Any,
    *,
    means: Any = None,
    covs: Any = None,
    emissions: Any = None,
    states: Names = None,
    step: Any = None,
) -> Graph:
    """Return a Markov chain ``s``, read through Gaussians or through a table.

    Parameters
    ----------
    start, P
        The first state's probabilities (k,), and the transitions (k, k) from row to column.
    means, covs
        For real readings, each with a leading axis of states. A scalar `covs` is shared.
    emissions
        For discrete readings: their probabilities in each state, (k, symbols).
    states
        Names for the states.
    step
        What one step of time is, as for `Graph`.
    """
    g = Graph(step=step)
    s = _markov_chain(g, start, P, states)
    if (means is None) != (covs is None) or (means is None) == (emissions is None):
        raise GraphError("hidden_markov needs either means= and covs=, or emissions=.")
    if emissions is not None:
        y = g.discrete("y", _names(emissions, -1, "y", s), over="time")
        return g.add(Categorical(y, select(emissions, s)))
    y = g.real("y", _names(means, -1, "y", s) if len(_shape(means)) > 1 else 1, over="time")
    return g.add(Normal(y, select(means, s), select(covs, s) if _shape(covs) else covs))


def switching(
    start: Any,
    P: Any,
    A: Any,
    Q: Any,
    C: Any,
    R: Any,
    *,
    B: Any = None,
    D: Any = None,
    b: Any = None,
    mean: Any = 0.0,
    cov: Any = None,
    states: Names = None,
    names: Names = None,
    step: Any = None,
) -> Graph:
    """Return `linear_gaussian` with its matrices picked by a Markov chain ``s``.

    Each of `A`, `Q`, `C`, `R`, `B` and `D` is a matrix that the modes share, or a stack (k, rows,
    columns) with one for each; `b` (k, n) adds an offset to the state. The rest is as for
    `hidden_markov` and `linear_gaussian`.
    """
    g = Graph(step=step)
    s = _markov_chain(g, start, P, states)

    def picked(matrix: Any) -> Expression:
        return select(matrix, s) if len(_shape(matrix)) == 3 else array(matrix)

    offset = None if b is None else select(b, s)
    return _linear(g, picked, A, Q, C, R, B, D, offset, mean, cov, names)


def _linear(
    g: Graph,
    picked: Callable[[Any], Expression],
    A: Any,
    Q: Any,
    C: Any,
    R: Any,
    B: Any,
    D: Any,
    offset: Expression | None,
    mean: Any,
    cov: Any,
    names: Names,
) -> Graph:
    x = g.real("x", _names(A, -1, "x") if names is None else names, over="time")
    y = g.real("y", _names(C, -2, "y", x) if _shape(C) else x.size, over="time")
    drift = picked(A) @ x.prev
    if offset is not None:
        drift += offset
    reading = picked(C) @ x
    if B is not None or D is not None:
        names = _names(D, -1, "u", y) if B is None else _names(B, -1, "u", x)
        u = g.input("u", names, over="time")
        drift = drift if B is None else drift + picked(B) @ u.prev
        reading = reading if D is None else reading + picked(D) @ u
    if cov is not None:
        g.add(Normal(x.first, mean, cov))
    return g.add(Normal(x, drift, picked(Q)), Normal(y, reading, picked(R)))


def _markov_chain(g: Graph, start: Any, P: Any, states: Names) -> Variable:
    s = g.discrete("s", _names(P, -1, "s") if states is None else states, over="time")
    g.add(Categorical(s.first, start), Categorical(s, select(P, s.prev)))
    return s


def _shape(given: Any) -> tuple[int, ...]:
    """Return the shape of an array or `Parameter`, apart from any axis of time."""
    return array(given).read([TIME]).shape


def _names(given: Any, axis: int, name: str, other: Variable | None = None) -> Any:
    """Return the labels, or else the length, of the axis of a matrix that runs along a variable.

    That is `axis`, unless names or the labels of the `other` variable show another. A vector is
    read as a row, and a scalar as one by one.
    """
    values = array(given).read([TIME])
    shape, inner = (1, 1, *values.shape), values.inner
    if inner is None or len(values.shape) < -axis:
        return shape[axis]
    if name in inner.names:
        axis = inner.names.index(name) - len(inner.names)
    elif other is not None and other.named and len(values.shape) > 1:
        theirs = [not counts(x) and set(x) == set(other.labels) for x in inner.labels[-2:]]
        axis = -3 - axis if theirs[axis] and not all(theirs) else axis
    labels = inner.labels[axis]
    numbered = counts(labels) or set(labels) == set(range(len(labels)))
    return shape[axis] if numbered else labels.tolist()
