"""Writing a template out: every factor at every step and plate member, in groups of like ones."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from factorgraph import memory
from factorgraph.data.problem import Problem
from factorgraph.expressions import Affine, Coefficient, Varying
from factorgraph.factor import PLACEMENT, Factor
from factorgraph.layout.flat.groups import Group, Member
from factorgraph.layout.flat.names import FactorNames
from factorgraph.layout.flat.sites import Sites
from factorgraph.template import Template
from factorgraph.variables import Ref


class Flat:
    """A graph as numbered `sites` and `groups` of like factors. It depends on no data."""

    def __init__(self, template: Template, sizes: Mapping[str, int]) -> None:
        self.sites = Sites(template, sizes)
        alike: dict[Hashable, list[tuple[Member, list[Ref]]]] = {}
        for factor, atoms in zip(template.factors, template.atoms, strict=True):
            form, refs, coefficients = _taken_apart(factor, atoms)
            span = self.sites.span(refs, factor.dims, factor.entries)
            if 0 not in span.shape:
                alike.setdefault(form, []).append((Member(factor, span, coefficients), refs))
        self.groups = [part for each in alike.values() for part in self._group(each).distinct()]
        self.names = FactorNames(self.groups)

    @classmethod
    def of(cls, problem: Problem) -> "Flat":
        """Return a problem's graph written out, which the graph keeps for these sizes."""
        template, sizes = problem.template, problem.sizes
        return template.bound(("flat", *sizes.items()), lambda: cls(template, sizes))

    def split(self, labels: np.ndarray) -> list[Group]:
        """Return groups in which a column's sites all have one label, such as being observed."""
        return [part for group in self.groups for part in group.split(labels)]

    def _group(self, alike: list[tuple[Member, list[Ref]]]) -> Group:
        members, locate = [member for member, _ in alike], self.sites.locate
        first, refs = alike[0]
        count = sum(member.span.size for member in members)
        what = f"Writing {first.factor} out {count:,} times"
        memory.require(32 * count * len(refs), what, "Split the data into parts.")
        widths = {ref: len(locate(ref, first.span, first.factor.index_dim)) for ref in refs}
        sites, row = np.empty((count, sum(widths.values())), int), 0
        for (factor, span, _), own in alike:
            columns = [site for ref in own for site in locate(ref, span, factor.index_dim)]
            if span.dims:
                block = sites[row : row + span.size].reshape(*span.shape, -1)
                for i, column in enumerate(columns):
                    block[..., i] = column
            else:
                sites[row] = columns
            row += span.size
        return Group(self.sites, members, sites, widths)


def _taken_apart(factor: Factor, atoms: list[Any]) -> tuple[Hashable, list[Ref], list[Coefficient]]:
    """Return what must be equal for a factor's rules to serve another, and its distinct atoms."""
    refs, coefficients, form = dict[Ref, int](), [], list[Any]([type(factor), len(atoms)])
    for atom in atoms:
        if isinstance(atom, Coefficient):
            coefficients.append(atom)
            form += atom.values.shape, len(atom.selectors)
            continue
        variable = atom.variable
        form += refs.setdefault(atom, len(refs)), variable.kind, variable.size
        for dim, at in atom.picks.items():
            if isinstance(at, Ref):
                form.append(("picked", variable.over.index(dim)))
    for name, port in factor.ports.items():
        form += name, _form(port)
    for name, value in vars(factor).items():
        if name not in PLACEMENT:
            form += name, _token(value)
    return tuple(form), list(refs), coefficients


def _form(port: Any) -> Hashable:
    if not isinstance(port, Affine):
        return port.key if isinstance(port, Varying) else None
    return tuple(
        (_form(source), *(op if op.kind == "[]" else (op.kind, _form(op.by)) for op in operations))
        for operations, source in port.terms
    )


def _token(value: Any) -> Any:
    """Return something that is equal for equal options, and never for different ones."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, list | tuple):
        return tuple(map(_token, value))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value
