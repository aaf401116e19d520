"""A graph with parameters in place of its fixed arrays, so that one read from a file can learn."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.errors import GraphError
from factorgraph.expressions import Affine, Coefficient, Parameter
from factorgraph.factor import Factor
from factorgraph.graph import Graph, require_graph
from factorgraph.labels import unused

#: A row of probabilities that has a zero starts this share of the way to a uniform one. Learning
#: never moves a zero, and data that contradict it would be impossible.
NUDGE = 1e-6


def freed(graph: Graph, free: Any) -> Graph:
    """Return a graph whose arrays are parameters: ``"all"``, or those of some variables' factors.

    A factor's one array takes the name of its child. Several go by port, as in ``y.cov``.
    """
    template = require_graph(graph).template
    everything = isinstance(free, str) and free == "all"
    listed = free if isinstance(free, list | tuple | set) else [free]
    wanted = set() if everything else {template.variable(key) for key in listed}
    names, factors, found = set(template.parameters), [], set()
    for factor in (each.as_added for each in template.all_factors):
        own = {factor.defines.variable} if factor.defines else {r.variable for r in factor.refs}
        arrays = list(_fixed_arrays(factor)) if everything or own & wanted else []
        owner = str(factor.defines or ",".join(map(str, factor.refs)))
        fresh: dict[Any, Any] = {}
        for port, which in arrays:
            alone = sum(other == port for other, _ in arrays) == 1
            name = owner if len(factor.coefficients) == 1 else f"{owner}.{port}"
            name = unused(name if alone else f"{name}.{len(fresh)}", names)
            fresh[which] = Coefficient(Parameter(name, _start(factor, which)), which.selectors)
            names.add(name)
            found |= own
        factors.append(factor.substituted(({x: x for x in factor.atoms()} | fresh).__getitem__))
    for variable in wanted - found:
        raise GraphError(f"free= names {variable.name!r}, whose distribution has no fixed array.")
    return Graph.of(replace(template, all_factors=(), parameters={})).add(*factors)


def _fixed_arrays(factor: Factor) -> Iterator[tuple[str, Coefficient]]:
    """Yield a factor's arrays by port, less those that state its form and not its numbers."""
    if factor.forced or factor.planning_only or factor.has.prior:
        return
    for name, port in factor.ports.items():
        if name in (factor.child, factor.most):
            continue
        for which in port.atoms() if isinstance(port, Affine) else [port]:
            if not isinstance(which, Coefficient) or which.parameters:
                continue
            values = which.values.array
            exact = which is port and not values.any()
            indicator = which is not port and which.selectors and np.isin(values, (0, 1)).all()
            if not (exact or indicator):
                yield name, which


def _start(factor: Factor, which: Coefficient) -> Any:
    """Return an array's numbers, labelled by state if it is a table over plain variables."""
    import xarray as xr

    values, refs, child = which.values, list(which.selectors), factor.defines
    array = values.array
    if child is not None and child.variable.kind == "discrete" and factor.port_axes.get("probs"):
        nudge = NUDGE * (array == 0).any(-1, keepdims=True)
        array, refs = (1 - nudge) * array + nudge / array.shape[-1], [*refs, child]
    if values.dims:
        dims = [*values.dims, *(f"axis {i}" for i in range(len(values.shape)))]
        return xr.DataArray(array, dict(values.coords), dims)
    plain = all(ref is ref.variable for ref in refs) and len(set(refs)) == len(refs)
    if refs and plain and len(refs) == array.ndim and not factor.dims:
        labels = {ref.name: np.fromiter(ref.labels, object) for ref in refs if ref.named}
        return xr.DataArray(array, labels, [ref.name for ref in refs])
    return array
