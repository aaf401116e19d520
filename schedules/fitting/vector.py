"""Every entry of every parameter, end to end in one vector, and all that is computed from it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.errors import DataError, GraphError, UnknownNameError
from factorgraph.expressions import Coefficient, Parameter, ParameterTape, Varying
from factorgraph.indexes.matching import Labelled, relabelled
from factorgraph.learning.surrogates import CONSTANT
from factorgraph.messages.linear import evaluate
from factorgraph.variables import Ref

Numbers = Mapping[Coefficient, np.ndarray]
#: How many entries of extended vectors one run of the tape may hold, for their slopes.
MOST_AT_ONCE = 2**16


class ComputedSlopes(NamedTuple):
    """The derivatives (computed, parameters) of some `computed` entries of an extended vector."""

    size: int
    computed: np.ndarray
    matrix: np.ndarray

    def behind(self, chosen: np.ndarray) -> np.ndarray:
        """Return which entries of the parameters are among the chosen, or move some that are."""
        return chosen[: self.matrix.shape[1]] | self.matrix[chosen[self.computed]].any(0)

    def pulled(self, gradient: np.ndarray) -> np.ndarray:
        """Return a gradient by the parameters, given one by each entry of the extended vector."""
        return gradient[: self.matrix.shape[1]] + gradient[self.computed] @ self.matrix


class Vector:
    """The layout of a problem's parameters in a vector, theta.

    The `extended` vector w starts with theta, and goes on with whatever is computed from it.

    Attributes
    ----------
    start, lower, upper
        The values that the problem gives the parameters, and their bounds.
    indirect, computes
        Which entries some computation reads, and whether there are any.
    positions
        For each coefficient, laid out as `Problem.number` is: its places in w, or `CONSTANT`.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self.template = problem, problem.template
        self._parameters, factors = self.template.parameters, self.template.all_factors
        self._tape = tape = self.template.bound("tape", lambda: ParameterTape.of(self.template))
        self.places, self.size, self.indirect = tape.places, tape.size, tape.indirect
        self.computes = bool(np.count_nonzero(self.indirect))
        self.pulled, self.extended, self.mirrored = tape.backward, tape.forward, tape.mirrored
        self._taken = {c: self._in_order(c, at) for c, at in tape.coefficients.items()}
        self.positions = _Positions(
            {c: np.where(tape.fixed[at], CONSTANT, at) for c, at in self._taken.items()}
        )
        self.start = tape.vector({name: self._given(name) for name in problem.parameters})
        self.lower, self.upper = (
            np.concatenate([[], *(getattr(x, side).ravel() for x in self._parameters.values())])
            for side in ("lower", "upper")
        )
        ports = [(factor, *each) for factor in factors for each in factor.ports.items()]
        self._whole = [
            (which, functools.partial(factor.clean, name))
            for factor, name, which in ports
            if which in self._taken
        ]
        self._varying = [each for each in ports if isinstance(each[2], Varying)]

    def arrays(self, w: np.ndarray) -> dict[Coefficient, np.ndarray]:
        """Return `Problem.numbers` at an extended vector, unchecked."""
        return {**self._problem.numbers, **{c: np.asarray(w[at]) for c, at in self._taken.items()}}

    def numbers(self, w: np.ndarray) -> dict[Coefficient, np.ndarray]:
        """As `arrays`, but raise `GraphError` if a factor does not allow them."""
        found = self.arrays(w)
        for which, clean in self._whole:
            found[which] = clean(found[which])
        return found

    def _tried(self, theta: np.ndarray, at: np.ndarray, value: np.ndarray) -> np.ndarray | None:
        """Return all coefficients with another value at some places; None if a factor refuses it.

        One that is computed from inputs is tried at their largest row.
        """

        def example(atom: Any) -> np.ndarray:
            if isinstance(atom, Coefficient):
                return numbers.get(atom, atom.values.array).reshape(-1, *atom.shape)[-1]
            rows = self._problem.values.get(atom.variable.name, np.ones(atom.variable.size))
            rows = rows.reshape(-1, atom.variable.size)
            return rows[np.argmax(abs(rows).sum(-1))]

        theta = theta.copy()
        theta[at] = value
        try:
            numbers = self.numbers(self.extended(theta))
            found, inner = [], {x for *_, port in self._varying for x in port.atoms()}
            for factor, name, port in self._varying:
                values = evaluate(port, [*map(example, port.atoms())], factor)
                found.append(factor.clean(name, np.asarray(values)))
        except (GraphError, DataError):
            return None
        found += [numbers[which] for which in self.positions if which not in inner]
        return np.concatenate([np.ravel(each) for each in found])

    def bounded(self, theta: np.ndarray) -> np.ndarray:
        """Return the nearest vector within the bounds."""
        return np.minimum(np.maximum(theta, self.lower), self.upper)

    def clipped(self, theta: np.ndarray) -> np.ndarray:
        """Return a vector without what round-off has put beyond a bound; raise if there is more."""
        if np.count_nonzero((theta > self.lower) & (theta < self.upper)) == len(theta):
            return theta
        found = self.bounded(theta)
        if not (abs(found - theta) <= 1e-12 * abs(theta)).all():
            raise GraphError("A parameter is not finite, or lies outside its bounds.")
        return found

    def behind(self, chosen: np.ndarray) -> np.ndarray:
        """Return which entries of theta are among some of w, or may move them."""
        p = len(self.start)
        return chosen[:p] | (self.indirect & chosen[p:].any())

    def slopes(self, w: np.ndarray, terms: Sequence[Any]) -> ComputedSlopes:
        """Return rough derivatives of the computed entries in some terms, for their curvature."""
        p, read = len(self.start), np.zeros(self.size + 1, bool)
        for term in terms if self._tape.steps else ():
            read[term.entries] = True
        computed = p + read[p:-1].nonzero()[0]
        matrix = np.zeros((len(computed), p))
        if len(computed):
            at = self.indirect.nonzero()[0]
            h = 1e-7 * np.maximum(abs(w[at]), 1e-3 * abs(self.start[at]))
            matrix[:, at] = self._differences(w, at, h + 1e-7 * (h == 0), computed).T
        return ComputedSlopes(self.size, computed, matrix)

    def _differences(
        self, w: np.ndarray, at: np.ndarray, h: np.ndarray, computed: np.ndarray
    ) -> np.ndarray:
        """Return the slopes by the entries `at`: all in one run of the tape, if that is defined."""
        theta, one = w[: len(self.start)], at[:, None] == np.arange(len(self.start))
        fits = len(at) == 1 or len(at) * len(w) <= MOST_AT_ONCE
        for step in (h[:, None], -h[:, None]) if fits else ():
            with contextlib.suppress(GraphError):
                return (self.extended(theta + step * one)[:, computed] - w[computed]) / step
        if len(at) == 1:
            return np.zeros((1, len(computed)))
        halves = slice(len(at) // 2), slice(len(at) // 2, None)
        return np.vstack([self._differences(w, at[half], h[half], computed) for half in halves])

    def slopes_on_hidden(self) -> Iterator[np.ndarray]:
        """Yield the places of each array that multiplies a hidden real, with its columns last."""
        ports = (port for factor in self.template.factors for port in factor.ports.values())
        for operations, source in (term for port in ports for term in port.terms):
            if isinstance(source, Ref) and not self._problem.complete(source.variable.name):
                for slope in (by for _, by in operations if isinstance(by, Coefficient)):
                    yield self.positions[slope] if slope.shape else self.positions[slope][..., None]

    def constrained(self, theta: np.ndarray, known: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the places of each parameter that is a "covariance", "symmetric" or "shares".

        Its factors say so by refusing other values, or by reading only a matrix's symmetric part.
        Parameters with entries that are `known` are left out.
        """
        checked = self.indirect.copy()
        operands = (x for *_, port in self._varying for x in port.atoms() if x in self.positions)
        for which in (*(which for which, _ in self._whole), *operands):
            at = self.positions[which]
            checked[at[(at >= 0) & (at < len(theta))]] = True
        for at in self.places.values():
            if at.size < 2 or not checked[at].all() or known[at].any():
                continue
            value, tried = theta[at], functools.partial(self._tried, theta, at)
            square = at.ndim > 1 and at.shape[-1] == at.shape[-2] > 1
            if square and (value == value.mT).all() and _is_symmetric(value, tried):
                positive = (linalg.diagonal(value) > 0).any() and tried(-value) is None
                yield "covariance" if positive else "symmetric", at
            elif _is_shares(value, tried):
                yield "shares", at

    def values(self, theta: np.ndarray) -> dict[str, Any]:
        """Return a vector by parameter, each labelled as its initial value is."""
        found = {}
        for name, at in self.places.items():
            found[name] = relabelled(np.array(theta[at]), self._parameters[name].value)
        return found

    def name(self, entry: int) -> str:
        """Return an entry as a user would index it."""
        name, at = next((name, at) for name, at in self.places.items() if (at == entry).any())
        return name + (str(np.argwhere(at == entry)[0].tolist()) if at.ndim else "")

    def option(self, given: Any, what: str, default: float = 0.0) -> np.ndarray:
        """Return a number for each entry, from a mapping by parameter; a bare name stands for 1."""
        found = np.zeros(len(self.start)) + default
        if given is None:
            return found
        if what != "fixed" and not isinstance(given, Mapping):
            raise GraphError(f"{what}= takes a number by name, as in {{'R': 0.1}}, not {given!r}.")
        for name, value in self._by_name(given, what).items():
            at = self.places[name]
            array = self._problem.template.laid_out(name, value, f"{what}[{name!r}]")
            if (array < 0).any():
                raise GraphError(f"{what}[{name!r}] is negative. Give zero or more.")
            try:
                found[at] = array
            except ValueError:
                raise GraphError(
                    f"{what}[{name!r}] has shape {array.shape}, but the parameter has shape "
                    f"{at.shape}. Give it that shape, or one value for all entries."
                ) from None
        return found

    def off_diagonal(self, given: Any) -> np.ndarray:
        """Return which entries lie off the diagonals of the parameters that are named."""
        found = np.zeros(len(self.start), bool)
        for name in self._by_name(given, "diagonal"):
            at = self._as_read(name)
            if at.ndim < 2 or at.shape[-1] != at.shape[-2]:
                raise GraphError(
                    f"diagonal= takes square matrices, and {name!r} has shape {at.shape}. A vector "
                    "of variances is diagonal already."
                )
            found[at] = ~np.eye(at.shape[-1], dtype=bool)
        return found

    def _as_read(self, name: str) -> np.ndarray:
        """Return a parameter's places, in the order in which a factor reads its values."""
        parameter = self._parameters[name]
        which = next((c for c in self._taken if parameter in c.parts), None)
        if which is None:
            return self.places[name]
        twin = which.like(relabelled(self.places[name], parameter.value))
        return twin.read(which.values.dims).array.astype(int)

    def _by_name(self, given: Any, what: str) -> dict[str, Any]:
        if isinstance(given, str | Parameter):
            given = [given]
        elif given is None:
            given = ()
        if not np.iterable(given):
            raise GraphError(f"{what}= takes parameters' names, or a dict by name, not {given!r}.")
        pairs = given.items() if isinstance(given, Mapping) else ((x, True) for x in given)
        found: dict[Any, Any] = {getattr(key, "name", key): value for key, value in pairs}
        for name in found:
            if name not in self.places:
                raise UnknownNameError("parameter", name, self.places, f" for {what}=")
        return found

    def _given(self, name: str) -> np.ndarray:
        own, value = self._parameters[name], self._problem.parameters[name]
        if type(value) is not np.ndarray:
            value = (
                self.template.laid_out(name, value, repr(own))
                if Labelled.of(own.value).bare
                else value
            )
        found = own.laid_out(value, self.template.dims)
        if found.shape != own.value.shape:
            raise GraphError(
                f"{own} has shape {own.value.shape} in the graph, and {found.shape} in this call. "
                "To fit or differentiate it, give it that length in the graph."
            )
        return found

    def _in_order(self, which: Coefficient, array: np.ndarray) -> np.ndarray:
        """Return a coefficient's places with its plates and times in the order of the data's."""
        values = which.values
        for axis, dim in enumerate(values.dims):
            if dim in values.coords and dim in self._problem.axes.coords:
                order = values.coords[dim].get_indexer(self._problem.axes.coords[dim])
                # Times that were placed on steps keep their order, but may differ by jitter.
                array = array.take(order, axis) if order.min() >= 0 else array
        return array


class _Positions(dict[Coefficient, np.ndarray]):
    def __missing__(self, which: Coefficient) -> np.ndarray:
        return np.broadcast_to(CONSTANT, which.values.array.shape)


def _is_symmetric(value: np.ndarray, tried: Callable[[np.ndarray], np.ndarray | None]) -> bool:
    """Tell whether a change below a matrix's diagonal is refused, or acts as one above it does."""
    scale = np.sqrt(abs(linalg.diagonal(value))) if value.any() else np.ones(value.shape[:-1])
    change = 1e-2 * np.tri(value.shape[-1], k=-1) * linalg.outer(scale, scale) / value.shape[-1]
    base, below, above = (tried(value + each) for each in (0.0, change, change.mT))
    if base is None or below is None or above is None:
        return below is above and base is not None
    return bool(abs(below - above).max() < 1e-8 * abs(below - base).max())


def _is_shares(value: np.ndarray, tried: Callable[[np.ndarray], np.ndarray | None]) -> bool:
    """Tell whether an array's rows sum to one, and are refused if they do not."""
    rows = value.min() >= 0 and (abs(value.sum(-1) - 1) < 1e-6).all()
    return bool(rows) and tried(0.999 * value) is None and tried(value) is not None
