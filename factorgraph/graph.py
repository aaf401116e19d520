"""The factor graph that a user builds. Schedules read its `Template`."""

import contextlib
import importlib
import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from factorgraph.engine.user_code.pinning import Pin
from factorgraph.errors import GraphError, UnknownNameError
from factorgraph.expressions import Coefficient, Parameter
from factorgraph.factor import Factor
from factorgraph.template import ROW, Template
from factorgraph.variables import SWEEP, TIME, Kind, Variable

Over = str | Sequence[str] | None

#: For each factor that a graph keeps, the one that it is a copy of.
_GIVEN: "weakref.WeakKeyDictionary[Factor, weakref.ref[Factor]]" = weakref.WeakKeyDictionary()


def stands_for(kept: Factor, factor: Factor) -> bool:
    """Tell whether a template's factor is one of `Graph.factors`, or was added as `factor`."""
    given = _GIVEN.get(kept.as_added)
    return factor in (kept, kept.as_added, given and given())


class Graph:
    """A factor graph, written as a template over time and plates.

    Parameters
    ----------
    step
        What one step of time is: a period such as ``"1D"``, ``"MS"`` or a Timedelta, or a number
        for numeric times. Rows absent from dated data are then missing readings. With ``"row"``
        each row is a step, whatever its label. By default regular times are steps, and gaps are
        refused, unless the graph has no dynamics or they vary with time.

    Examples
    --------
    >>> from factorgraph.nodes import Normal
    >>> g = Graph()
    >>> x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    >>> _ = g.add(Normal(x, x.prev, cov=0.1), Normal(y, x, cov=1.0))
    """

    def __init__(self, *, step: Any = None) -> None:
        self.variables: dict[str, Variable] = {}
        self.factors: list[Factor] = []
        self.parameters: dict[str, Parameter] = {}
        self._plates: set[str] = set()
        self._implied: Mapping[str, tuple[Any, ...]] = {}
        self._frozen: Template | None = None
        #: What the users' code was when `_frozen` was made, if this graph is to notice changes.
        self._watched: Pin | None = None
        self._followed: list[_Followed] = []
        self.step = step

    @classmethod
    def of(cls, template: Template, live: bool = False) -> "Graph":
        """Return a new graph that starts as a template.

        It sees users' functions as the template does, or if `live` as they are at each call.
        """
        graph = cls()
        graph.variables, graph.parameters = dict(template.variables), dict(template.parameters)
        graph.factors, graph._plates = list(template.all_factors), set(template.dims)
        graph._step, graph._implied, graph._frozen = template.step, template.implied, template
        if live and template.pin is not None:
            graph.factors = [each.as_added for each in template.all_factors]
            graph._watched = template.pin
        return graph

    @property
    def step(self) -> Any:
        """What one step of time is. It can be set, as on a graph that was learned or loaded."""
        return self._step

    @step.setter
    def step(self, step: Any) -> None:
        self._step, self._frozen = _checked(step), None

    def discrete(self, name: str, states: int | Sequence[Hashable], over: Over = None) -> Variable:
        """Add a discrete variable, given its state names or their count.

        Without `over` it is single. ``"time"`` is the one ordered dimension; any other is a plate.
        """
        return self._declare(name, "discrete", states, over)

    def real(self, name: str, size: int | Sequence[Hashable] = 1, over: Over = None) -> Variable:
        """Add a real vector, given its component names or their count. Its prior starts flat."""
        return self._declare(name, "real", size, over)

    def input(self, name: str, size: int | Sequence[Hashable] = 1, over: Over = None) -> Variable:
        """Add a real vector without a distribution: it is supplied with the data, or planned."""
        return self._declare(name, "input", size, over)

    def random(self, name: str, over: Over = None) -> Variable:
        """Add a random parameter. A Bayesian node, such as `Dirichlet`, gives its prior."""
        variable = Variable(name, "random", 1, over)
        if TIME in variable.over:
            raise GraphError(
                f"The random parameter {name!r} cannot be over time. To let it drift, stream the "
                "graph with schedules.Online(forgetting=...)."
            )
        return self._declare(name, "random", 1, over)

    def add(self, *factors: Factor) -> "Graph":
        """Check factors, copy their arrays and add them; all of them, or none if one is refused."""
        added, parameters, implied = [], dict[str, Parameter](), dict(self._implied)
        for factor in factors:
            if not isinstance(factor, Factor):
                raise GraphError(f"Graph.add takes factors, not {factor!r}. Unpack a list with *.")
            for atom in factor.atoms():
                if isinstance(atom, Coefficient):
                    self._collect(atom, parameters)
                elif self.variables.get(atom.variable.name) is not atom.variable:
                    raise GraphError(f"In {factor}: {atom} belongs to another graph.")
            added.append(factor.resolved(implied))
        # A random parameter's axes come from its first reader, which may follow its prior.
        if read := {
            n for n in implied.keys() - self._implied if self.variables[n].kind == "random"
        }:
            self.factors = [
                factor.resolved(implied) if _awaits(factor, read) else factor
                for factor in (*self.factors, *added)
            ]
        else:
            self.factors += added
        self.parameters |= parameters
        for given, kept in zip(reversed(factors), reversed(self.factors), strict=False):
            _GIVEN[kept] = weakref.ref(given)
        self._followed += [
            _Followed(given, kept)
            for given, kept in zip(
                factors, self.factors[len(self.factors) - len(factors) :], strict=True
            )
            if given.runs_users_code
        ]
        self._implied = implied
        self._frozen = None
        return self

    def copy(self) -> "Graph":
        """Return a graph with the same variables and factors, which can be extended on its own."""
        graph = Graph.of(self.template, live=self._watched is not None)
        graph._followed = list(self._followed)
        return graph

    def do(self, settings: Mapping[Any, Any]) -> "Graph":
        """Return the graph after an intervention, as in ``net.do({"valve": "shut"})``.

        Each variable that is named loses its own distribution, and takes its value for certain.
        """
        # The new factors are nodes, which stand above the graph.
        interventions = importlib.import_module("factorgraph.nodes.interventions")
        return interventions.intervened(self, settings)

    def draw(self, unroll: Any = None, schedule: Any = None, **options: Any) -> Any:
        """Draw the template, or `unroll` steps of it; see `factorgraph.plots.draw`."""
        from factorgraph.plots import draw

        return draw(self, unroll, schedule, **options)

    @property
    def template(self) -> Template:
        """The graph as it stands now, with all that users' functions read. It never changes."""
        for each in self._followed:
            each.catch_up()
        if self._frozen is None or (self._watched is not None and self._watched.outdated()):
            self._frozen = Template(
                dict(self.variables),
                tuple(self.factors),
                dict(self.parameters),
                self._step,
                self._implied,
            )
            self._watched = self._frozen.pin
        return self._frozen

    def __getitem__(self, name: str) -> Variable:
        if not isinstance(name, str) or name not in self.variables:
            raise UnknownNameError("variable", name, self.variables)
        return self.variables[name]

    def __contains__(self, name: object) -> bool:
        return name in self.variables

    def __getstate__(self) -> dict[str, Any]:
        for each in self._followed:
            each.catch_up()
        return {**self.__dict__, "_frozen": None, "_watched": None, "_followed": []}

    def __repr__(self) -> str:
        lines = [
            f"{v.kind} {v.name}: {list(v.labels) if v.named else v.size}"
            + (f" over {', '.join(v.over)}" if v.over else "")
            for v in list(self.variables.values())[:20]
        ] + [str(factor) for factor in self.factors[:20]]
        counts = f"Graph of {len(self.variables)} variables and {len(self.factors)} factors"
        counts += "" if self.step is None else f", with step {self.step!r}"
        return "\n  ".join([counts, *lines])

    def _repr_html_(self) -> str:
        from factorgraph.plots import notebook

        return notebook.graph(self)

    def _declare(self, name: str, kind: Kind, labels: Any, over: Over) -> Variable:
        variable = Variable(name, kind, labels, over)
        taken = [dim for dim in variable.over if dim in self.variables]
        if name in self.variables or name in self._plates or taken:
            raise GraphError(f"The name {[*taken, name][0]!r} is already in use. Choose another.")
        swept = SWEEP in variable.over or (kind == "random" and SWEEP in self._plates)
        if swept and any(each.kind == "random" for each in (variable, *self.variables.values())):
            raise GraphError(
                f"Random parameters are learned in passes along {SWEEP!r}. Rename that plate."
            )
        self.variables[name] = variable
        self._plates.update(variable.over)
        self._frozen = None
        return variable

    def _collect(self, coefficient: Coefficient, found: dict[str, Parameter]) -> None:
        for parameter in coefficient.parameters:
            name = parameter.name
            if self.parameters.get(name, found.setdefault(name, parameter)) is not parameter:
                raise GraphError(f"Two parameters are named {name!r}. Reuse one, or rename one.")


class _Followed:
    """Keeps a graph's copy of a user's node in step with the node that the user still holds."""

    def __init__(self, given: Factor, kept: Factor) -> None:
        self._given, self._kept, self._seen = given, kept, dict(vars(given))

    def catch_up(self) -> None:
        """Pass on any attribute that the user has set since the last time."""
        for name, value in vars(self._given).items():
            if self._seen.get(name, self) is not value and self._given.is_users(name):
                self._seen[name] = vars(self._kept)[name] = value


def _awaits(factor: Factor, random: set[str]) -> bool:
    """Tell whether a factor has arrays that run along the axes of some random parameters."""
    numbered = any(isinstance(axis, int) for axes in factor.port_axes.values() for axis in axes)
    return numbered and any(ref.variable.name in random for ref in factor.refs)


def _checked(step: Any) -> Any:
    """Return a step as None, `ROW`, a number, a period's name, a Timedelta or a pandas offset."""
    if step is None or (isinstance(step, str) and step == ROW):
        return step and ROW
    if isinstance(step, Real) and not isinstance(step, bool | np.timedelta64):
        if 0 < (number := float(step)) < math.inf:
            return int(number) if number.is_integer() else number
    else:
        import pandas as pd

        from factorgraph.indexes.calendars import offset

        with contextlib.suppress(TypeError, ValueError, AttributeError):
            own = step if isinstance(step, str | pd.offsets.BaseOffset) else pd.Timedelta(step)
            if pd.Timestamp(2000, 1, 1) + offset(own) > pd.Timestamp(2000, 1, 1):
                return own
    raise GraphError(
        "step= takes a positive period such as '1D', 'MS' or a Timedelta, a number for numeric "
        f"times, or 'row'; not {step!r}."
    )


def require_graph(given: Any) -> Graph:
    """Return an argument, once it is known to be a graph."""
    if not isinstance(given, Graph):
        raise GraphError(f"Expected a fg.Graph, not {type(given).__name__}. A model has a .graph.")
    return given
