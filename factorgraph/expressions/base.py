"""Expressions and their operators, and affine sums of variables and coefficients."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from factorgraph import expressions
from factorgraph.errors import GraphError


class Expression:
    """Base of everything that combines by operators and NumPy's functions; see `arithmetic`."""

    __pandas_priority__ = 5000
    #: Whether it stands for known numbers, as opposed to a variable or a sum of terms.
    is_array = False

    @property
    def terms(self) -> tuple["Term", ...]:
        """The expression as a sum."""
        return (Term((), self),)

    @property
    def T(self) -> Any:  # noqa: N802
        """The transpose."""
        return expressions.applied(np.transpose, self)

    def atoms(self) -> Sequence[Any]:
        """Return every coefficient and reference that it is made of."""
        return (self,)

    def substituted(self, change: Callable[[Any], Any]) -> Any:
        """Return the expression with each of its `atoms` passed through `change`."""
        return change(self)

    def text(self, depth: int) -> str:
        """Return the expression as it reads within a formula."""
        return str(self)

    def reshape(self, *shape: Any) -> Any:
        """Return the entries in another shape."""
        whole = shape[0] if len(shape) == 1 else shape
        return expressions.applied(np.reshape, self, whole)

    def sum(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """Return the sum of the entries, or the sums along an axis."""
        return expressions.applied(np.sum, self, axis=axis, keepdims=keepdims)

    def __getitem__(self, key: Any) -> Any:
        return expressions.applied(operator.getitem, self, key)

    __iter__: Any = None

    def __add__(self, other: Any) -> Any:
        return expressions.arithmetic.add(self, other)

    def __radd__(self, other: Any) -> Any:
        nothing = isinstance(other, int) and other == 0
        return self if nothing else expressions.arithmetic.add(other, self)

    def __pos__(self) -> "Expression":
        return self

    def __neg__(self) -> Any:
        return self * -1.0

    def __abs__(self) -> Any:
        return expressions.applied(np.absolute, self)

    def __sub__(self, other: Any) -> Any:
        return expressions.arithmetic.subtract(self, other)

    def __rsub__(self, other: Any) -> Any:
        return expressions.arithmetic.subtract(other, self)

    def __mul__(self, other: Any) -> Any:
        return expressions.arithmetic.multiply(self, other)

    def __rmul__(self, other: Any) -> Any:
        return expressions.arithmetic.multiply(other, self)

    def __truediv__(self, other: Any) -> Any:
        return expressions.arithmetic.divide(self, other)

    def __rtruediv__(self, other: Any) -> Any:
        return expressions.arithmetic.divide(other, self)

    def __pow__(self, other: Any) -> Any:
        return expressions.applied(np.power, self, other)

    def __rpow__(self, other: Any) -> Any:
        return expressions.applied(np.power, other, self)

    def __lt__(self, other: Any) -> Any:
        return expressions.applied(np.less, self, other)

    def __le__(self, other: Any) -> Any:
        return expressions.applied(np.less_equal, self, other)

    def __gt__(self, other: Any) -> Any:
        return expressions.applied(np.greater, self, other)

    def __ge__(self, other: Any) -> Any:
        return expressions.applied(np.greater_equal, self, other)

    def __matmul__(self, other: Any) -> Any:
        return expressions.arithmetic.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return expressions.arithmetic.matmul(other, self)

    def __float__(self) -> float:
        raise GraphError(
            f"{self} has no fixed value. Use NumPy's functions on it, put it in a list, or pass it "
            "to your function through fg.computed."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc.nout != 1:
            return NotImplemented
        return expressions.arithmetic.numpys(ufunc, inputs, {})

    def __array_function__(self, function: Any, _: Any, arguments: Any, options: Any) -> Any:
        return expressions.arithmetic.numpys(function, arguments, options)


# On an array of objects, a ufunc calls each entry's method of its own name.
for _name in "exp expm1 log log1p sqrt sin cos tan arctan sinh cosh tanh".split():  # noqa: SIM905
    setattr(Expression, _name, lambda self, name=_name: getattr(np, name)(self))


class Operation(NamedTuple):
    """A linear map: ``by @ v``, ``v @ by``, ``by * v``, or the components ``v[by]``."""

    kind: Literal["@", "right @", "*", "[]"]
    by: Any


class Term(NamedTuple):
    """A real variable or a coefficient, and the maps applied to it, first to last."""

    operations: tuple[Operation, ...]
    source: Any


@dataclass(frozen=True, eq=False)
class Affine(Expression):
    """A sum of terms. They combine by position."""

    parts: tuple[Term, ...]

    @property
    def terms(self) -> tuple[Term, ...]:
        """The expression as a sum."""
        return self.parts

    def substituted(self, change: Callable[[Any], Any]) -> "Affine":
        """Return the expression with each coefficient and reference passed through `change`."""

        def changed(term: Term) -> Term:
            operations = [
                op if op.kind == "[]" else Operation(op.kind, op.by.substituted(change))
                for op in term.operations
            ]
            return Term(tuple(operations), term.source.substituted(change))

        return Affine(tuple(map(changed, self.parts)))

    def lag(self, n: int) -> "Affine":
        """Return the expression with its variables n steps earlier: ``x["pos"].lag(2)``."""
        return self._moved(lambda ref: ref.lag(n))

    def at(self, *members: Any, **named: Any) -> "Affine":
        """Return the expression with its variables at a step or at members; see `Ref.at`."""
        return self._moved(lambda ref: ref.at(*members, **named))

    @property
    def prev(self) -> "Affine":
        """The expression one step earlier."""
        return self.lag(1)

    @property
    def first(self) -> "Affine":
        """The expression at the first step."""
        return self.at(time=0)

    @property
    def last(self) -> "Affine":
        """The expression at the last step."""
        return self.at(time=-1)

    def _moved(self, move: Callable[[Any], Expression]) -> "Affine":
        arrays = [atom for atom in self.atoms() if atom.is_array]
        refs = [atom for atom in self.atoms() if not atom.is_array]
        dims = {"time", *(dim for ref in refs for dim in ref.variable.over)}
        if any(each.selectors or each.names & dims for each in arrays):
            raise GraphError(f"The arrays in {self} vary too. Move its variables one by one.")
        return self.substituted(lambda atom: atom if atom.is_array else move(atom))

    def atoms(self) -> list[Any]:
        """Return every coefficient and reference."""
        return [atom for operand in self.operands() for atom in operand.atoms()]

    def operands(self) -> list[Any]:
        """Return the source of each term, and then the arrays that are applied to it."""
        found = []
        for operations, source in self.parts:
            found.append(source)
            found += [by for kind, by in operations if kind != "[]"] if operations else ()
        return found

    @property
    def size(self) -> int | None:
        """The number of components; None where every term is a scalar that fits any number."""
        sizes = {size for term in self.parts if (size := term_size(term)) is not None}
        if len(sizes) > 1:
            raise GraphError(
                f"{self} adds terms of sizes {sorted(sizes)}. Terms combine by position, so "
                "multiply each by a matrix that gives them one size."
            )
        return sizes.pop() if sizes else None

    def __repr__(self) -> str:
        def written(term: Term) -> str:
            text = str(term.source)
            for kind, by in term.operations:
                forms = {
                    "[]": f"{text}{list(by) if kind == '[]' else ''}",
                    "right @": f"{text} @ {by}",
                }
                text = forms.get(kind, f"{by} {kind} {text}")
            return text

        return " + ".join(map(written, self.parts[:6])) + (" + ..." if len(self.parts) > 6 else "")


def term_size(term: Term) -> int | None:
    """Return the number of components of a resolved term, checking each shape on the way."""
    source = term.source
    if source.is_array and len(source.shape) > 1:
        raise GraphError(
            f"{source} has shape {source.shape} where a vector is added. For one row per step, "
            "wrap a DataArray with a 'time' axis in fg.array; for one per state, use fg.select."
        )
    size = (*source.shape, None)[0] if source.is_array else source.variable.size
    for kind, by in term.operations:
        if kind == "[]":
            size = len(by)
        elif by.shape:
            shape = by.shape[::-1] if kind == "right @" else by.shape
            fits = size in (None, shape[-1]) or (kind == "*" and 1 in (size, shape[-1]))
            if len(shape) > (1 if kind == "*" else 2) or not fits:
                raise GraphError(
                    f"An array of shape {by.shape} cannot be applied by {kind[-1]} to {source}, of "
                    f"size {size} there. Use @ with a matrix of {size} columns, or * with a scalar."
                )
            size = max(size or 1, shape[0]) if kind == "*" else (1, shape[0])[len(shape) - 1]
    return size
