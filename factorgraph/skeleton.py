"""A graph without its numbers, whose bindings serve every graph of the same structure."""

import copy
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from factorgraph.coefficients import Values
from factorgraph.data.problem import Problem
from factorgraph.engine import catalogue, revision
from factorgraph.engine.digests import digest
from factorgraph.engine.packages import is_toolkits
from factorgraph.engine.user_code.auditing import calls_back
from factorgraph.engine.user_code.pickling import Reach
from factorgraph.engine.user_code.pinning import Pin
from factorgraph.expressions import Choices, Coefficient, Parameter
from factorgraph.factor import Factor
from factorgraph.template import Template

#: How many skeletons a process keeps, besides those of the graphs that are alive.
KEPT = 32
#: A graph with more factors, or more bytes in its indices and options, keeps to itself.
MOST_FACTORS, MOST_BYTES = 500, 2**21


class Skeleton(Template):
    """A template without numbers, which so many `graphs` have shared."""

    graphs = 0


P = TypeVar("P", bound=Problem)
_SKELETONS: OrderedDict[Hashable, tuple[Skeleton, list[Coefficient]]] = OrderedDict()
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
    return problem.replaced(template=skeleton, numbers=numbers)


def _found(template: Template) -> Any:
    """Return the skeleton, its coefficient for each of the template's, and their numbers."""
    factors = template.all_factors
    if type(template) is not Template or len(factors) > MOST_FACTORS:
        return None
    if template.random or (code := _signature(factors, template.pin)) is None:
        return None
    blanks: dict[Coefficient, Coefficient] = {}

    def blanked(atom: Any) -> Any:
        return blanks.setdefault(atom, _blank(atom)) if isinstance(atom, Coefficient) else atom

    parameters = {name: _blank_parameter(each) for name, each in template.parameters.items()}
    bare = tuple(factor.substituted(blanked) for factor in factors)
    parts = template.variables, bare, parameters, template.step, template.implied
    structure = digest((parts[0], [*map(_without_code, bare)], parts[2:]), most_bytes=MOST_BYTES)
    if structure is None or (now := revision.current()) is None:
        return None
    with _LOCK:
        kept = _SKELETONS.pop(key := (now, structure, code), None)
        if kept is None or _signature(kept[0].all_factors, kept[0].pin) != code:
            kept = Skeleton(*parts), [*blanks.values()]
            kept[0].pin = template.pin
        _SKELETONS[key] = kept
        kept[0].graphs += 1
        if len(_SKELETONS) > KEPT:
            _SKELETONS.popitem(last=False)
    blanks = dict(zip(blanks, kept[1], strict=True))
    return kept[0], blanks, {blank: which.values.array for which, blank in blanks.items()}


def _signature(factors: Sequence[Factor], pin: Pin | None) -> Hashable:
    """Return what tells the users' functions of some factors from others; None if nothing can.

    A skeleton runs the functions of the graph that it was made from, and their pin holds them to
    what they were. So it serves a later graph only while both graphs' functions read the same.
    """
    own = [factor for factor in factors if factor.runs_users_code or factor.functions]
    if not own:
        return ()
    if pin is None or pin.outdated() or calls_back(pin):
        return None
    if any(f._pin is not pin or f.functions or not is_toolkits(type(f)) for f in own):
        return None
    state = Reach([getattr(factor.as_added, "function", None) for factor in own]).pickled()
    return state.signature() if len(state.content) <= MOST_BYTES else None


def _without_code(factor: Factor) -> Factor:
    if not factor.runs_users_code:
        return factor
    clone = factor.pinned(None)
    vars(clone).pop("function", None)
    return clone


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
