"""All the occurrences of one factor in a problem, as arrays, and the checks on counts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.data.series import Series, place
from factorgraph.errors import DataError
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.messages.linear import evaluate
from factorgraph.template import Template
from factorgraph.variables import TIME, Ref

if TYPE_CHECKING:
    from factorgraph.data.problem import Problem


class Occurrences:
    """A factor along the batch, its own dimensions, and the states of some `modes`.

    It starts at the first step where it applies, or at `since` if that is later.

    Attributes
    ----------
    spans
        The positions along each axis. A mode's axis is keyed by the reference.
    index
        The same, shaped to broadcast against each other.
    unknown
        Values for references that have no data. The caller adds those of reals.
    """

    def __init__(
        self, problem: "Problem", factor: Factor, modes: Sequence[Ref] = (), since: int = 0
    ) -> None:
        self.problem, self.factor = problem, factor
        sizes, refs = {**problem.axes.sizes, **factor.entries}, factor.refs
        fixed = [ref.step % sizes[TIME] for ref in refs if ref.step is not None]
        start = max([*fixed, *(ref.delay for ref in refs)])
        spans: dict[Any, np.ndarray] = {
            d: np.arange(sizes[d]) for d in (*problem.batch, *factor.dims)
        }
        spans |= {ref: np.arange(ref.variable.size) for ref in modes}
        if TIME in spans:
            spans[TIME] = spans[TIME][max(start, since) :]
        self.spans, self.shape = spans, tuple(map(len, spans.values()))
        self.index: dict[Any, Any] = {TIME: start} | dict(
            zip(spans, np.ix_(*spans.values()), strict=True)
        )
        self.unknown: list[tuple[Ref, Any]] = [(ref, self.index[ref]) for ref in modes]

    def place(self, ref: Ref) -> dict[str, Any]:
        """Return the position along each dimension of the batch and of a reference's variable."""
        at = dict(self.index)
        for dim, pick in ref.picks.items():
            if isinstance(pick, Ref):
                at[dim] = self.atom(pick)
            elif isinstance(pick, int):
                at[dim] = pick
            else:
                at[dim] = np.asarray(pick)[self.index[self.factor.index_dim(pick)]]
        at[TIME] = at[TIME] - ref.delay if ref.step is None else ref.step
        return at

    def atom(self, atom: Any) -> Any:
        """Return the value of a coefficient or a reference."""
        if isinstance(atom, Coefficient):
            index = [
                *(self.index[dim] for dim in atom.values.dims),
                *map(self.atom, atom.selectors),
            ]
            return self.problem.number(atom)[(*index, ...)]
        for ref, value in self.unknown:
            if ref.same(atom):
                return value
        name, at = atom.variable.name, self.place(atom)
        return self.problem.values[name][(*(at[dim] for dim in self.problem.dims_of(name)), ...)]

    def port(self, name: str) -> Any:
        """Return the value of one port."""
        port = self.factor.ports[name]
        if isinstance(port, Ref | Coefficient):
            return self.atom(port)
        return evaluate(port, [*map(self.atom, port.atoms())], self.factor)

    def parents(self) -> dict[str, Any]:
        """Return every port but the child."""
        return {name: self.port(name) for name in self.factor.ports if name != self.factor.child}


def require_counts(template: Template, given: Mapping[str, Series]) -> None:
    """Raise at the first entry that some factor takes as a count, and that is none."""
    for factor in template.counting:
        assert factor.part is not None
        ref, read = factor.part
        if (series := given.get(ref.variable.name)) is None:
            continue
        values = series.array[..., read]
        if (wrong := (values < 0) | (values > np.floor(values))).any():
            *index, k = first = np.argwhere(wrong)[0]
            where = _where(ref, dict(zip(series.dims, index, strict=True)), read[k], series.coords)
            raise DataError(
                f"The data for {ref.variable.name!r} hold {values[tuple(first)]:.15g}{where}, but "
                f"{factor} takes counts: whole numbers, none negative. Mark a missing one with NaN."
            )


def require_enough_trials(problem: "Problem") -> None:
    """Raise at the first count that exceeds its factor's `most`, whatever the states."""
    for factor in problem.template.counting:
        if factor.most is None:
            continue
        out, most = factor.ports[factor.child or ""], factor.ports[factor.most]
        atoms = [*out.atoms(), *most.atoms()]
        atoms += [ref for x in atoms if isinstance(x, Coefficient) for ref in x.selectors]
        refs = [x for x in atoms if isinstance(x, Ref)]
        states = [r for r in refs if r.variable.kind == "discrete"]
        known = all(problem.complete(ref.variable.name) for ref in states)
        if not known or any(ref.variable.name not in problem.values for ref in refs):
            continue  # the run finds such a count impossible
        each = Occurrences(problem, factor)
        counts, trials = each.port(factor.child or ""), each.port(factor.most)
        if (wrong := (counts > trials) | ((trials > np.floor(trials)) & (counts >= 0))).any():
            shape = (*each.shape, wrong.shape[-1])
            *index, k = first = tuple(np.argwhere(np.broadcast_to(wrong, shape))[0])
            count, limit = (np.broadcast_to(x, shape)[first] for x in (counts, trials))
            at = {dim: span[i] for (dim, span), i in zip(each.spans.items(), index, strict=True)}
            where = _where(refs[0], at, None if out.terms[0].operations else k, problem.axes.coords)
            raise DataError(
                f"The data for {refs[0].variable.name!r} hold {count:.15g}{where}, but {factor} "
                f"has {limit:.15g} {factor.most} there. Give a whole number that is no less."
            )


def _where(ref: Ref, at: Mapping[str, Any], component: Any, coords: Mapping[str, Any]) -> str:
    """Return a position in a variable's data for a message, with any labels."""
    labels = [str(coords[dim][i]) for dim, i in at.items() if dim in coords]
    text = f" at {place(at.values())}" * bool(at) + f" ({', '.join(labels)})" * bool(labels)
    if component is None or ref.variable.size == 1:
        return text
    return f"{text} in component {ref.variable.labels[component]!r}"
