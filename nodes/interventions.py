"""Interventions: graphs in which variables are set by force, and so cut off from their causes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.expressions import Affine
from factorgraph.factor import Factor
from factorgraph.graph import Graph
from factorgraph.nodes.categorical import Categorical
from factorgraph.nodes.normal import Normal
from factorgraph.variables import Ref, Variable


def intervened(graph: Graph, settings: Mapping[Any, Any]) -> Graph:
    """Return the graph in which some variables take given values, whatever their parents say."""
    if not isinstance(settings, Mapping):
        raise GraphError(f"do takes values by name, as in {{'valve': 'shut'}}, not {settings!r}.")
    template = graph.template
    factors, forced = [each.as_added for each in template.all_factors], []
    for key, value in settings.items():
        variable = template.variable(key)
        if getattr(key, "variable", key) is not key:
            raise GraphError(f"do sets a whole variable. Give {variable.name!r}, not {key}.")
        forced.append(_point_mass(variable, value))
        own = [factor for factor in factors if _is_distribution_of(factor, variable)]
        factors = [factor for factor in factors if factor not in own]
        undirected = (f for f in factors if f.child is None and not f.planning_only)
        tied = (f for f in undirected if any(ref.variable is variable for ref in f.refs))
        if not own and (factor := next(tied, None)):
            raise GraphError(
                f"{factor} does not say what causes {variable.name!r}, so there is nothing to cut. "
                "To condition on a value, give it as data."
            )
    # A random parameter that only the old factors read goes with them, and so does its prior.
    read = {ref.variable.name for f in factors if not f.has.prior for ref in f.refs}
    variables = {k: v for k, v in template.variables.items() if v.kind != "random" or k in read}
    kept = [f for f in factors if all(ref.variable.name in variables for ref in f.refs)]
    empty = replace(template, variables=variables, all_factors=(), parameters={})
    return Graph.of(empty).add(*kept, *forced)


def _is_distribution_of(factor: Factor, variable: Variable) -> bool:
    port = factor.ports.get(factor.child or "")
    sources = [term.source for term in port.terms] if isinstance(port, Affine) else [port]
    own = [x.variable for x in sources if isinstance(x, Ref) and x.variable.kind != "input"]
    if variable in own and set(own) != {variable}:
        raise GraphError(
            f"{factor} does not say which of its variables it causes. Write it with one of them "
            "alone as its first argument."
        )
    return variable in own


def _point_mass(variable: Variable, value: Any) -> Factor:
    if variable.kind == "real":
        factor: Factor = Normal(variable, value, cov=0.0)
    elif variable.kind != "discrete":
        raise GraphError(f"{variable.name!r} is no discrete or real variable, so has no causes.")
    elif (np.ndim(value) and not isinstance(value, tuple)) or value not in variable.labels:
        raise UnknownNameError("state", value, variable.labels, f" in {variable.name!r}")
    else:
        factor = Categorical(
            variable, 1.0 * (np.arange(variable.size) == variable.labels.index(value))
        )
    factor.forced = True
    return factor
