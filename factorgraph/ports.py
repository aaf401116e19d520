"""The values of a factor's ports, as arrays or Gaussians, and the factor's weight at them."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.expressions import Coefficient
from factorgraph.factor import Factor
from factorgraph.messages.elimination import condition
from factorgraph.messages.gaussian import Gaussian, total
from factorgraph.messages.linear import evaluate
from factorgraph.variables import Ref


def port_values(
    factor: Factor,
    atom: Callable[[Any], Any],
    without: str | None = None,
    combine: Callable[[Callable[..., Any], list[Any]], Any] = operator.call,
) -> dict[str, Any]:
    """Return a factor's ports as its rules take them, except the one named by `without`.

    `atom` gives the value of each coefficient and reference, in the order of the ports. A layout
    whose values exist only once a program runs passes a `combine` that defers the call of
    a function on those values.
    """
    return {
        name: atom(port)
        if isinstance(port, Ref | Coefficient)
        else combine(functools.partial(evaluate, port, owner=factor), [*map(atom, port.atoms())])
        for name, port in factor.ports.items()
        if name != without
    }


def one_of(options: Sequence[Any], chosen: Sequence[Array]) -> Gaussian | Array:
    """Return the real value whose entry of `chosen` is true, which may differ from mode to mode."""
    terms = []
    for option, here in zip(options, chosen, strict=True):
        weight = np.expand_dims(np.where(here, 1.0, 0.0), -1)
        terms.append(option.scaled(weight) if isinstance(option, Gaussian) else weight * option)
    return total(terms, None)


def prediction_error(factor: Factor, ports: Mapping[str, Any], given: bool = False) -> Gaussian:
    """Return a factor's prediction of its child, less the child, which is a reading if `given`."""
    child, (rule, forward) = factor.child or "", factor.predictor(given)
    taken = {k: x for k, x in ports.items() if k != child or rule == "forward_given"}
    return forward(**taken) - ports[child]


def log_weights(factor: Factor, ports: Mapping[str, Any], rivals: int) -> Array:
    """Return the log of a factor whose reals are all known, where `rivals` axes of modes compete.

    Unlike its `log_density`, this ranks a mode's point mass above the others' densities.
    """
    if factor.linear and rivals:
        return condition(prediction_error(factor, ports), rivals=rivals).log_likelihood
    return factor.rule("log_density", needed="for its value at given states")[1](**ports)
