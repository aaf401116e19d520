"""What each axis of a factor's coefficients stands for, so that their labels can be matched.

A selector's axis runs along its states. In ``A @ x`` the columns run along x, and the rows along
whatever the result meets. The axes of a whole port are as `Factor.port_axes` has them.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.coefficients import matched
from factorgraph.expressions import Affine, Coefficient, Term, Varying
from factorgraph.indexes.matching import Along, Labelled, counts
from factorgraph.variables import Ref, is_random


class _Vector(NamedTuple):
    """A vector's declared labels, and the `key` under which others are kept once they are seen."""

    along: Along
    key: Hashable


#: Vectors that are added or compared, entry by entry. The first has the last word on labels.
Tied = list[_Vector]


class Roles:
    """Matches the coefficients of one factor. Labels that are new go into `implied`."""

    def __init__(
        self,
        ports: Mapping[str, Any],
        port_axes: Mapping[str, tuple[str | int, ...]],
        refs: Sequence[Ref],
        implied: dict[str, tuple[Any, ...]],
    ) -> None:
        self._given, self._port_axes, self._refs, self._implied = ports, port_axes, refs, implied
        self._local: dict[Hashable, tuple[Any, ...]] = {}
        self._random = next(filter(is_random, ports.values()), None)
        self._ports = {name: self._own(port) for name, port in ports.items()}
        for name, axes in port_axes.items():
            if isinstance(ports.get(name), Affine):
                tied = self._axis(axes[0])
                tied += self._ports[name]
                self._ports[name] = tied

    def match(self) -> None:
        """Give each coefficient its roles, and read its values in their order."""
        for name, port in self._given.items():
            if isinstance(port, Coefficient | Varying):
                self._match(port, self._declared(name, len(port.shape)))
            elif isinstance(port, Affine):
                for term in port.terms:
                    for which, axes in self._term(term, self._ports[name]):
                        self._match(which, axes)

    def along(self, port: str) -> Along:
        """Return the role of an axis that runs along a port."""
        return self._along(self._ports[port])

    def _own(self, port: Any) -> Tied:
        """Return the variables whose entries are those of a port."""
        if isinstance(port, Affine):
            direct = (t for t in port.terms if all(op.kind in ("*", "[]") for op in t.operations))
            return [vector for term in direct for vector in self._source(term)]
        return [_variable(port)] if isinstance(port, Ref) and not is_random(port) else []

    def _source(self, term: Term) -> Tied:
        """Return a term's variable, after any choice of components, unless it is spread wider."""
        if not isinstance(term.source, Ref):
            return []
        vector, size = _variable(term.source), term.source.variable.size
        for kind, by in term.operations:
            if kind == "[]":
                picks = (tuple(known[i] for i in by) for known in self._along([vector]).known)
                kept = tuple(x for x in picks if vector.along.strict or {*x} != {*range(len(x))})
                vector, size = _Vector(vector.along._replace(known=kept), object()), len(by)
            elif kind != "*":
                break
            elif size == 1 and by.shape not in ((), (1,)):
                return []
        return [vector]

    def _term(self, term: Term, result: Tied) -> Iterator[tuple[Coefficient, list[Tied]]]:
        """Yield each coefficient of a term, with what its own axes run along."""
        maps = [op for op in term.operations if op.kind not in ("*", "[]") and op.by.shape]
        stages = [self._source(term), *([] for _ in maps)]
        stages[-1] = result if not maps or len(maps[-1].by.shape) > 1 else []
        steps = [("*", term.source)] * term.source.is_array + [*term.operations]
        for kind, by in steps:
            if kind == "[]":
                continue
            if kind == "*" or not by.shape:
                yield by, [[] if by.shape == (1,) else stages[0]]
            else:
                before, after = stages.pop(0), stages[0]
                yield by, [before, after] if kind != "@" or len(by.shape) < 2 else [after, before]

    def _axis(self, which: str | int) -> Tied:
        if isinstance(which, str):
            return self._ports[which]
        known = self._implied.get(self._random.variable.name, ()) if self._random else ()
        return [_Vector(known[which], which)] if which < len(known) else []

    def _declared(self, port: str, rank: int) -> list[Tied]:
        if port not in self._port_axes:
            return [[] for _ in range(rank)]
        axes = [self._axis(which) for which in self._port_axes[port]]
        wide = [tied for tied in axes if any(len(x) > 1 for x in self._along(tied).known)]
        return wide if len(wide) == rank < len(axes) else axes  # a vector for a row or a column

    def _match(self, which: Coefficient | Varying, own: Sequence[Tied]) -> None:
        if isinstance(which, Varying):
            for operand in (each for each in which.operands if each.is_array):
                self._match(operand, [[] for _ in operand.shape])
            which.write()
        elif which.by_position or isinstance(which.source, np.ndarray):
            return
        shape = which.shape if isinstance(which, Varying) else which.values.shape
        axes = [*([_variable(ref)] for ref in which.selectors), *own[: len(which.shape)]]
        axes = [*([] for _ in shape[len(axes) :]), *axes][: len(shape)]
        labelled: set[int] = set()
        for part in which.inner():
            places = range(len(axes) - part.array.ndim, len(axes))
            part = part.turned([self._along(axes[i]) for i in places])
            for i, labels in zip(places, part.labels, strict=True):
                if not counts(labels):
                    self._learn(axes[i], labels)
                    labelled.add(i)
        roles = [self._along(tied or self._others(n)) for tied, n in zip(axes, shape, strict=True)]
        which.arrange(
            [role._replace(strict=True) if i in labelled else role for i, role in enumerate(roles)]
        )

    def _learn(self, tied: Tied, labels: Any) -> None:
        """Check labels along some vectors, and keep any that are new."""
        if not tied:  # nothing says what the axis is, but its labels may
            tied += [x for x in self._others(len(labels)) if self._along([x]).find(labels)]
            tied.append(_Vector(Along(), frozenset(labels)))
        along = self._along(tied)
        if along.find(labels) is None:
            matched(Labelled(labels.to_numpy(), (None,), (labels,)), [along], "an array")
            key = tied[0].key
            kept: Any = self._implied if isinstance(key, str) else self._local
            kept[key] = (*kept.get(key, ()), tuple(labels))

    def _others(self, size: int) -> Tied:
        """Return the factor's variables of some size, as vectors that an axis might run along."""
        variables = dict.fromkeys(ref.variable for ref in self._refs)
        fitting = (v for v in variables if v.size == size and v.kind != "random")
        return [_Vector(Along(known=(v.labels,)), v.name) for v in fitting]

    def _along(self, tied: Tied) -> Along:
        known = tuple(
            labels
            for along, key in tied
            for labels in (*along.known, *self._implied.get(key, self._local.get(key, ())))  # type: ignore[call-overload]
        )
        return tied[0].along._replace(known=known) if tied else Along()


def _variable(ref: Ref) -> _Vector:
    return _Vector(ref.variable.along()._replace(name=str(ref)), ref.variable.name)
