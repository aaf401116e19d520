"""Dynamics in continuous time."""

import copy
import datetime
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.errors import GraphError
from factorgraph.expressions import (
    Affine,
    Coefficient,
    Operation,
    Term,
    Varying,
    affine,
    applied,
    coefficient,
)
from factorgraph.expressions import discretisation as exact
from factorgraph.expressions.matrices import include, is_zero, square_matrix, term_matrix
from factorgraph.factor import Factor, components_of
from factorgraph.messages.gaussian import Gaussian, Moments, stack
from factorgraph.messages.nonlinear.flows import DIFFUSION, START, STEP, Flow
from factorgraph.messages.nonlinear.functions import argument_ports
from factorgraph.messages.nonlinear.sigma_points import Linearisation
from factorgraph.nodes.nonlinear import Nonlinear
from factorgraph.nodes.normal import Normal, covariance, require_square
from factorgraph.rules import Capabilities
from factorgraph.variables import GAP, TIME, Ref, Variable

_GAP = Variable(GAP, "input", 1, TIME)


class SDE(Factor):
    """``dx = drift dt + noise``, where the noise has covariance ``diffusion * dt``.

    Parameters
    ----------
    out
        The state: a real variable over time.
    drift, arguments
        Its rate of change, in which ``out.prev`` stands for the state as it moves. All else is held
        over the step. An affine expression is discretised exactly. A function, followed by its
        arguments as for `Nonlinear`, is integrated.
    dt
        The length of a step: a number, a Timedelta, or arithmetic on inputs and parameters. By
        default it is the gap between the time labels, in seconds if they are dates.
    diffusion
        The noise's covariance per unit of time, in any form that `Normal` takes a covariance.
    options
        For a function: ``method``, ``points``, ``angles`` and ``period``, as for `Nonlinear`; and
        ``tol=1e-6``, the most that a substep's estimated error may be of the state's movement.

    Examples
    --------
    >>> import factorgraph as fg
    >>> g = fg.Graph()
    >>> x = g.real("x", over="time")
    >>> _ = g.add(Normal(x.first, 1.0, cov=0.0), SDE(x, -np.log(2) * x.prev, diffusion=0.1))
    >>> fg.infer(g, {"time": [0.0, 1.0, 3.0]})["x"].mean.values.ravel()
    array([1.   , 0.5  , 0.125])
    """

    child = "out"
    continuous = True
    port_axes: ClassVar[dict[str, Any]] = {
        "drift": ("out",),
        DIFFUSION: ("out", "out"),
        **Normal.port_axes,
    }

    def __new__(cls, out: Any = None, drift: Any = None, *_: Any, **__: Any) -> Any:
        """Choose the kind by the drift."""
        return object.__new__(NonlinearSDE if cls is SDE and callable(drift) else cls)

    def __init__(
        self,
        out: Any,
        drift: Any,
        *arguments: Any,
        dt: Any = None,
        diffusion: Any = 0.0,
        **options: Any,
    ) -> None:
        whole = isinstance(out, Ref) and out.variable.kind == "real" and not out.delay
        if not (whole and TIME in out.free):
            raise GraphError(f"SDE takes a whole real variable over time, not {out!r}.")
        self._take_drift(out, drift, arguments, **options)
        self.ports[DIFFUSION] = coefficient(diffusion, f"the diffusion of {out}")
        if isinstance(dt, str):
            raise GraphError(f"SDE({out}) takes dt as a number or a Timedelta, not as {dt!r}.")
        if isinstance(dt, datetime.timedelta | np.timedelta64):
            dt = dt / np.timedelta64(1, "s")
        if dt is not None:
            self.ports[STEP] = coefficient(dt, f"the step of {out}")

    def check(self) -> None:
        """Require the drift, the diffusion and the step to fit the state."""
        super().check()
        out, ports = self.defines, self.ports
        assert out is not None
        n = out.variable.size
        if "drift" in ports and ports["drift"].size not in (None, n):
            raise GraphError(f"{out} has {n} components, but its drift has {ports['drift'].size}.")
        if DIFFUSION in ports:
            require_square(ports[DIFFUSION].shape, n, "diffusion")
        if STEP in ports and ports[STEP].shape:
            raise GraphError(
                f"dt has shape {ports[STEP].shape}, but must be one number. For uneven steps leave "
                "it out and label the data with their times, or give an input."
            )
        if sum(map(out.same, self.refs)) > 1:
            raise GraphError(f"the drift reads {out}. Write the moving state as {out.prev}.")

    def clean(self, port: str, values: np.ndarray) -> np.ndarray:
        """Require a positive step, and a diffusion that is a covariance."""
        if port == STEP and not (values > 0).all():
            raise GraphError(
                f"the step dt is {values.min():g}, but must be positive: time may not repeat or "
                "run backward."
            )
        if port == DIFFUSION:
            return covariance(values, len(self.ports[port].shape), "diffusion")
        return super().clean(port, values) if port == "cov" else values

    def resolved(self, implied: dict[str, tuple[Any, ...]] | None = None) -> Any:
        """Return the factor over one step, which is what a graph keeps."""
        if STEP not in self.ports and "mean" not in self.ports:
            clone = copy.copy(self)
            clone.ports = {**self.ports, STEP: coefficient(_GAP, STEP)}
            return clone.resolved(implied)
        found = super().resolved(implied)
        return LinearSDE(found).resolved(implied) if "drift" in self.ports else found

    def written_out(self, factors: Sequence[Factor]) -> list[Factor]:
        """Refuse to hold still a variable that another `SDE` moves."""
        moving = {f.defines.variable for f in factors if f.continuous and f.defines}
        for ref in self.refs:
            if ref.variable in moving and not (ref is self.defines or self._is_state(ref)):
                raise GraphError(
                    f"its drift reads {ref}, which also moves during the step. Make them "
                    "components of one variable, with one SDE. To hold a variable over each step, "
                    "give it a Normal."
                )
        return [self]

    def __repr__(self) -> str:
        return "SDE" + super().__repr__().removeprefix(type(self).__name__)

    def _take_drift(self, out: Ref, drift: Any, arguments: Sequence[Any], **options: Any) -> None:
        if arguments or options:
            raise GraphError(
                f"The drift of SDE({out}) is not a function, so it takes no arguments, and no "
                "options but dt= and diffusion=."
            )
        Factor.__init__(self, out=affine(out), drift=affine(drift))

    def _is_state(self, atom: Any) -> bool:
        return isinstance(atom, Ref) and self.defines is not None and atom.same(self.defines.prev)


class LinearSDE(SDE, Normal):
    """An affine `SDE` over one step: a `Normal` whose arrays are computed from the drift's."""

    def __init__(self, source: Factor) -> None:
        out, dt = source.defines, source.ports[STEP]
        assert out is not None
        n, state = out.variable.size, out.prev
        matrices: dict[Any, Any] = {}
        for term in (term for term in source.ports["drift"].terms if not is_zero(term.source)):
            known = (state, *filter(None, matrices))
            ref = (
                None if term.source.is_array else [*filter(term.source.same, known), term.source][0]
            )
            include(matrices, ref, _unlabelled(term_matrix(term, n)))
        F, Q = matrices.pop(state, np.zeros((n, n))), square_matrix(source.ports[DIFFUSION], n)
        terms = [_times(applied(exact.transition, F, dt), state)]
        terms += [_times(applied(exact.held_response, F, B, dt), x) for x, B in matrices.items()]
        noise = applied(exact.gathered_noise, F, _unlabelled(Q), dt)
        Normal.__init__(self, out, Affine(tuple(terms)), noise)
        # Those that inputs or parameters set stay as ports, so that each value is checked.
        checked = {k: source.ports[k] for k in (STEP, DIFFUSION)}
        checked = {k: x for k, x in checked.items() if isinstance(x, Varying) or x.parameters}
        self.ports = checked | self.ports

    def forward(self, mean: Gaussian | Array, cov: Array, **_: Array) -> Gaussian:
        """``mean + noise``."""
        return super().forward(mean, cov)

    def log_density(self, out: Array, mean: Array, cov: Array, **_: Array) -> Array:
        """``log N(out; mean, cov)``."""
        return super().log_density(out, mean, cov)

    def draw(self, noise: Array, mean: Array, cov: Array, **_: Array) -> Array:
        """``mean + noise @ root(cov)``."""
        return super().draw(noise, mean, cov)

    def statistics(self, regressors: Gaussian, out: Any, mean: Any, cov: Array, **_: Array) -> Any:
        """The second moments of ``out - mean`` and the regressors."""
        return super().statistics(regressors, out, mean, cov)

    def surrogates(self, total: Any, cells: Any) -> list[Any]:
        """As for any `Normal`."""
        return total.surrogates(*(self.ports[k] for k in ("out", "mean", "cov")), cells=cells)

    def at_even_steps(self) -> Self:
        """Return the same dynamics over a constant step, which settle in the same distribution."""
        if not isinstance(self.ports.get(STEP), Varying):
            return self

        def even(which: Any) -> Any:
            F, *rest, _ = which.formula.arguments
            return applied(which.formula.function, F, *rest, applied(exact.telling_step, F))

        terms = [_times(even(by), source) for ((_, by),), source in self.ports["mean"].terms]
        clone = copy.copy(self)
        clone.ports = Normal(self.defines, Affine(tuple(terms)), even(self.ports["cov"])).ports
        return clone.resolved()


class NonlinearSDE(SDE, Nonlinear):
    """An `SDE` with a function over one step. All its noise comes with the line that it fits."""

    additive = False

    @property
    def effort(self) -> int:
        """One step may take thousands of calls, so even a short run is worth compiling."""
        return 5000

    def check(self) -> None:
        """Note also whether there is any noise to follow."""
        super().check()
        self.noisy = not is_zero(self.ports[DIFFUSION])

    def _take_drift(
        self, out: Ref, drift: Any, arguments: Sequence[Any], tol: float = 1e-6, **options: Any
    ) -> None:
        if not (isinstance(tol, float) and 1e-12 <= tol < 1):
            raise GraphError(f"SDE({out}) needs a tol from 1e-12 to below one, not {tol!r}.")
        if unknown := options.keys() - {"method", "points", "angles", "period"}:
            raise GraphError(f"SDE({out}) takes no {min(unknown)}=. Its noise is diffusion=.")
        Nonlinear.__init__(self, out, drift, cov=0.0, **options)
        self.ports[START], reads = affine(out.prev), list[Any]()
        for name, port in argument_ports(arguments).items():
            if not any(map(self._is_state, port.atoms())):
                reads.append(name)
                self.ports[name] = port
            elif (part := components_of(port)) is None:
                raise GraphError(
                    f"In SDE({out}): the argument {port} mixes the state with other terms. Pass "
                    f"{out.prev} or components of it, and combine them within the function."
                )
            else:
                reads.append(tuple(part[1].tolist()) if port.terms[0].operations else None)
        self.tol, self.reads = tol, tuple(reads)

    def _capabilities(self) -> Capabilities:
        return super()._capabilities()._replace(linearised=True)

    def _applied(self, arguments: dict[str, Any]) -> tuple[Flow, Gaussian]:
        beliefs = {name: x for name, x in arguments.items() if isinstance(x, Gaussian)}
        return Flow(self, self.size, arguments, list(beliefs)), stack(list(beliefs.values()))

    def _certain(self, applied: Any, noise: Array) -> Gaussian:
        value, _, gathered = applied.linearised(applied.centre, sloped=False)
        return value + Gaussian.noise(gathered)

    def _tangent(self, applied: Any, at: Array, spread: Array) -> Linearisation:
        return Linearisation(at, *applied.linearised(at))

    def _fit(self, applied: Any, belief: Moments) -> Linearisation:
        line = super()._fit(applied, belief)
        if self.method == "linearise" or not self.noisy:
            return line
        return line._replace(error=line.error + applied.linearised(belief.mean, sloped=False)[2])


def _unlabelled(matrix: Any) -> Any:
    """Return a matrix whose labels have been matched as one that has none to match again."""
    return applied(np.positive, matrix)


def _times(matrix: Any, source: Any) -> Term:
    return Term((Operation("@", matrix),), Coefficient(np.ones(1)) if source is None else source)
