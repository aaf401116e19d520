"""A graph without its numbers, whose bindings serve every graph of the same structure."""

import copy
import threading
from collections import OrderedDict
from typing import Any, TypeVar

import numpy as np

from factorgraph.coefficients import Values
from factorgraph.data.problem import Problem
from factorgraph.engine import catalogue, revision
from factorgraph.engine.digests import digest
from factorgraph.expressions import Choices, Coefficient, Parameter
from factorgraph.template import Template

#: How many skeletons a process keeps, besides those of the graphs that are alive.
KEPT = 32
#: A graph with more factors, or more bytes in its indices and options, keeps to itself.
MOST_FACTORS, MOST_BYTES = 500, 2**21


class Skeleton(Template):
    """A template without numbers, which so many `graphs` have shared."""

    graphs = 0


P = TypeVar("P", bound=Problem)
_SKELETONS: OrderedDict[tuple[int, str], tuple[Skeleton, list[Coefficient]]] = OrderedDict()
_LOCK = threading.Lock()


def shared(problem: P) -> P:
    """Return the same problem on its graph's skeleton; or as it is, if the graph has none.

    The skeleton has the same variables, and its factors and their coefficients in the same order.
    Every number is in `Problem.numbers`. Bind and load with this problem, and label results with
    the original, which alone has the parameters and the labels of the arrays.
    """
    template = problem.template
    if not (found := template.bound("skeleton", lambda: _found(template))):
        return problem
    skeleton, blanks, numbers = found
    if problem.numbers:
        if not problem.numbers.keys() <= blanks.keys():
            return problem
        numbers = numbers | {blanks[which]: array for which, array in problem.numbers.items()}
    twin = object.__new__(type(problem))
    vars(twin).update(vars(problem), template=skeleton, numbers=numbers)
    return twin


def _found(template: Template) -> Any:
    """Return the skeleton, its coefficient for each of the template's, and their numbers."""
    factors = template.all_factors
    if type(template) is not Template or len(factors) > MOST_FACTORS:
        return None
    if template.random or any(factor.runs_users_code for factor in factors):
        return None
    blanks: dict[Coefficient, Coefficient] = {}

    def blanked(atom: Any) -> Any:
        return blanks.setdefault(atom, _blank(atom)) if isinstance(atom, Coefficient) else atom

    parameters = {name: _blank_parameter(each) for name, each in template.parameters.items()}
    bare = tuple(factor.substituted(blanked) for factor in factors)
    parts = template.variables, bare, parameters, template.step, template.implied
    if (key := digest(parts, most_bytes=MOST_BYTES)) is None or (now := revision.current()) is None:
        return None
    with _LOCK:
        kept = _SKELETONS.pop((now, key), None) or (Skeleton(*parts), [*blanks.values()])
        _SKELETONS[now, key] = kept
        kept[0].graphs += 1
        if len(_SKELETONS) > KEPT:
            _SKELETONS.popitem(last=False)
    blanks = dict(zip(blanks, kept[1], strict=True))
    return kept[0], blanks, {blank: which.values.array for which, blank in blanks.items()}


def _blank(which: Coefficient) -> Coefficient:
    """Return a coefficient of the same form that holds NaN."""
    if isinstance(which, Parameter):
        return _blank_parameter(which)
    unknown = np.broadcast_to(np.nan, which.values.array.shape)
    parts = Choices(map(_blank_parameter, which.parameters))
    blank = Coefficient(parts[0] if len(parts) == 1 else parts or unknown, which.selectors)
    blank.values = Values(unknown, which.values.dims)
    return blank


def _blank_parameter(parameter: Parameter) -> Parameter:
    blank = copy.copy(parameter)
    blank.source, blank.value = blank, np.broadcast_to(np.nan, np.shape(parameter.value))
    return blank


# A rule is given its numbers at run time, and does not read them from the graph.
catalogue.PARTS[Template] = lambda template: template.parts
catalogue.PARTS[Coefficient] = lambda x: (
    (x.name, np.shape(x.value))
    if isinstance(x, Parameter)
    else (x.parameters, x.selectors, _blank(x).values if hasattr(x, "values") else x.source)
)
