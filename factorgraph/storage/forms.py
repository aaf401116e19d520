"""How each basic type is taken apart into named values, and put together again.

These names are the file format: a later version must go on reading them.
"""

import datetime
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from factorgraph.data.problem import Observed, Problem
from factorgraph.data.series import Series
from factorgraph.errors import FileError
from factorgraph.expressions import (
    Affine,
    Choices,
    Coefficient,
    Formula,
    Operation,
    Parameter,
    Term,
    Varying,
)
from factorgraph.expressions.operations import NAMED, is_named
from factorgraph.factor import PLACEMENT, Factor
from factorgraph.graph import Graph
from factorgraph.indexes.axes import Axes
from factorgraph.storage import labelled
from factorgraph.storage.catalogue import built_in
from factorgraph.template import ROW, Template
from factorgraph.variables import Ref, Variable

GENERATORS = {
    cls.__name__: cls
    for cls in (
        np.random.PCG64,
        np.random.PCG64DXSM,
        np.random.MT19937,
        np.random.Philox,
        np.random.SFC64,
    )
}
#: NumPy's elementwise functions are mere arithmetic, so they need not be handed in again.
UFUNCS = {each.__name__: each for each in vars(np).values() if isinstance(each, np.ufunc)}


class Form(NamedTuple):
    """``join(**split(value))`` is the value again, for any value of the type `of`."""

    of: Any
    split: Callable[[Any], dict[str, Any]]
    join: Callable[..., Any]


def attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    """Return the split of an object into some of its attributes."""
    return lambda value: {name: getattr(value, name) for name in names}


def split_node(node: Factor) -> dict[str, Any]:
    """Return a node's ports and options. The rest is worked out again when it joins a graph."""
    cls = type(node)
    options = {
        name: value
        for name, value in vars(node).items()
        if name not in PLACEMENT
        and not (built_in(cls) and name.startswith("_"))
        and not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    return {"ports": node.ports, "options": options}


def join_node(cls: type[Factor], ports: dict[str, Any], options: dict[str, Any]) -> Factor:
    """Return a node with these ports and options."""
    node = object.__new__(cls)
    Factor.__init__(node, **ports)
    vars(node).update(options)
    return node


def _split_coefficient(which: Coefficient) -> dict[str, Any]:
    several = isinstance(which.source, Choices)
    numbers: dict[str, Any]
    numbers = {"choices": list(which.source)} if several else {"source": which.source}
    if which.roles and "values" not in vars(which):  # in a formula, where they are not found again
        numbers["roles"] = which.roles
    return {**numbers, "selectors": which.selectors, "by_position": which.by_position}


def _join_coefficient(
    selectors: Any,
    source: Any = None,
    choices: Any = None,
    by_position: bool | None = None,
    roles: Any = (),
) -> Coefficient:
    which = Coefficient(source if choices is None else Choices(choices), selectors)
    which.roles = roles
    # Format 1 lacks the flag. It read the states and components of a DataArray by position.
    values = (x.value if isinstance(x, Parameter) else x for x in choices or [source])
    labelled = any(isinstance(value, xr.DataArray) for value in values)
    which.by_position = labelled if by_position is None else by_position
    return which


def _split_parameter(which: Parameter) -> dict[str, Any]:
    bounds = {} if which.bounds is None else {"bounds": which.bounds}
    return {"name": which.name, "initial": which.value, **bounds}


def _split_formula(formula: Formula) -> dict[str, Any]:
    function = NAMED[formula.function] if is_named(formula.function) else formula.function
    return {"function": function, **attributes("arguments", "options")(formula)}


def _join_formula(function: Any, arguments: Any, options: Any) -> Formula:
    if isinstance(function, str):
        function = {name: each for each, name in NAMED.items()}[function]
    return Formula(function, arguments, options)


def _split_affine(expression: Affine) -> dict[str, Any]:
    return {"terms": [[t.source, [list(op) for op in t.operations]] for t in expression.terms]}


def _join_affine(terms: list[Any]) -> Affine:
    return Affine(tuple(Term(tuple(Operation(*op) for op in ops), of) for of, ops in terms))


def _split_template(template: Template) -> dict[str, Any]:
    variables, factors = list(template.variables.values()), list(template.all_factors)
    return {"variables": variables, "factors": factors, "step": template.step}


def _join_template(variables: list[Variable], factors: list[Factor], step: Any = ROW) -> Template:
    """Add the factors afresh, so that a file's numbers are checked as a user's are.

    Format 1 has no `step`, and each row was one.
    """
    graph = Graph.of(Template({variable.name: variable for variable in variables}, (), {}))
    graph.step = step
    return graph.add(*factors).template


def _join_variable(name: str, kind: Any, labels: Any, over: Any) -> Variable:
    return Variable(name, kind, len(labels) if isinstance(labels, range) else labels, over)


def _coefficients(template: Template) -> list[Coefficient]:
    return [which for factor in template.all_factors for which in factor.coefficients]


def _split_problem(problem: Problem) -> dict[str, Any]:
    every = enumerate(_coefficients(problem.template))
    return {
        **attributes("template", "values", "axes", "batch", "parameters", "compiled")(problem),
        "observed": {name: tuple(each) for name, each in problem.observed.items()},
        "given": {name: (x.array, x.dims, x.coords) for name, x in problem.given.items()},
        "numbers": {i: problem.numbers[which] for i, which in every if which in problem.numbers},
    }


def _join_problem(
    template: Template, observed: Any, given: Any, numbers: Any, **rest: Any
) -> Problem:
    every = _coefficients(template)
    return Problem(
        template,
        observed={name: Observed(*each) for name, each in observed.items()},
        given={name: Series(*each) for name, each in given.items()},
        numbers={every[i]: array for i, array in numbers.items()},
        **rest,
    )


def _join_axes(sizes: Mapping[str, int], coords: Mapping[str, Any], expected: Any = ()) -> Axes:
    axes = Axes()
    axes.expected = dict(expected)
    for dim, size in sizes.items():
        axes = axes.replaced(dim, size, coords.get(dim))
    return axes


def _split_generator(generator: np.random.Generator) -> dict[str, Any]:
    bits = generator.bit_generator
    if type(bits) not in GENERATORS.values():
        raise FileError(f"A {type(bits).__name__} cannot be saved. Use one of NumPy's generators.")
    return {"state": bits.state, "seeds": bits.seed_seq}


def _join_generator(state: Any, seeds: Any) -> np.random.Generator:
    bits = GENERATORS[state["bit_generator"]](seeds)
    bits.state = state
    return np.random.Generator(bits)


def _items(of: type) -> Form:
    return Form(of, lambda value: {"items": list(value)}, lambda items: of(items))


def _one(of: type) -> Form:
    """Return the form of a pandas scalar, as an index of one."""
    return Form(of, lambda value: {"index": pd.Index([value])}, lambda index: index[0])


#: By name in the file. The first that fits a value is used.
FORMS = {
    "set": _items(set),
    "frozenset": _items(frozenset),
    "range": Form(range, attributes("start", "stop", "step"), lambda **k: range(*k.values())),
    "slice": Form(slice, attributes("start", "stop", "step"), lambda **k: slice(*k.values())),
    "scalar": Form(np.generic, lambda x: {"array": np.asarray(x)}, lambda array: array[()]),
    "ufunc": Form(
        np.ufunc, lambda function: {"name": function.__name__}, lambda name: UFUNCS[name]
    ),
    "masked": Form(np.ma.MaskedArray, attributes("data", "mask"), np.ma.MaskedArray),
    "generator": Form(np.random.Generator, _split_generator, _join_generator),
    "seeds": Form(np.random.SeedSequence, lambda seeds: dict(seeds.state), np.random.SeedSequence),
    "missing": Form(type(pd.NA), attributes(), lambda: pd.NA),
    "bytes": Form(bytes, lambda x: {"digits": x.hex()}, lambda digits: bytes.fromhex(digits)),
    "moment": _one(datetime.datetime),
    "duration": _one(datetime.timedelta),
    "period": _one(pd.Period),
    "date": Form(datetime.date, attributes("year", "month", "day"), datetime.date),
    "time of day": Form(
        datetime.time,
        lambda time: {"text": time.isoformat()},
        lambda text: datetime.time.fromisoformat(text),
    ),
    "offset": Form(
        pd.offsets.BaseOffset,
        labelled.split_offset,
        lambda kind, options: labelled.OFFSETS[kind](**options),
    ),
    "interval": Form(pd.Interval, attributes("left", "right", "closed"), pd.Interval),
    "range index": Form(pd.RangeIndex, attributes("start", "stop", "step", "name"), pd.RangeIndex),
    "date index": Form(pd.DatetimeIndex, labelled.split_dates, labelled.join_dates),
    "duration index": Form(
        pd.TimedeltaIndex,
        lambda index: {"data": index.to_numpy(), "freq": index.freq, "name": index.name},
        pd.TimedeltaIndex,
    ),
    "interval index": Form(
        pd.IntervalIndex,
        attributes("left", "right", "closed", "name"),
        pd.IntervalIndex.from_arrays,
    ),
    "category index": Form(
        pd.CategoricalIndex,
        attributes("codes", "categories", "ordered", "name"),
        lambda name, **rest: pd.CategoricalIndex(pd.Categorical.from_codes(**rest), name=name),
    ),
    "period index": Form(
        pd.PeriodIndex,
        lambda index: {"ordinals": index.asi8, "freq": index.freqstr, "name": index.name},
        pd.PeriodIndex.from_ordinals,
    ),
    "multi-index": Form(
        pd.MultiIndex,
        lambda index: {key: list(getattr(index, key)) for key in ("levels", "codes", "names")},
        labelled.join_levels,
    ),
    "index": Form(pd.Index, labelled.split_index, labelled.join_index),
    "Series": Form(pd.Series, labelled.split_series, labelled.join_series),
    "DataFrame": Form(pd.DataFrame, labelled.split_frame, labelled.join_frame),
    "DataArray": Form(xr.DataArray, labelled.split_array, labelled.join_array),
    "Dataset": Form(xr.Dataset, labelled.split_dataset, labelled.join_dataset),
    "variable": Form(Variable, attributes("name", "kind", "labels", "over"), _join_variable),
    "reference": Form(Ref, attributes("variable", "delay", "step", "picks"), Ref),
    "parameter": Form(Parameter, _split_parameter, Parameter),
    "formula": Form(Formula, _split_formula, _join_formula),
    "varying": Form(Varying, attributes("formula"), Varying),
    "ellipsis": Form(type(...), attributes(), lambda: ...),
    "coefficient": Form(Coefficient, _split_coefficient, _join_coefficient),
    "expression": Form(Affine, _split_affine, _join_affine),
    "template": Form(Template, _split_template, _join_template),
    "graph": Form(Graph, attributes("template"), lambda template: Graph.of(template, live=True)),
    "problem": Form(Problem, _split_problem, _join_problem),
    "axes": Form(Axes, attributes("sizes", "coords", "expected"), _join_axes),
}
