"""Linear systems in and out, as SciPy and python-control hold them, and the steady Kalman gain."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine.linalg import spans
from factorgraph.errors import GraphError
from factorgraph.graph import Graph, require_graph
from factorgraph.labels import Axis, labelled
from factorgraph.layout.sliced.families import SlotNaming
from factorgraph.layout.sliced.grounding import Grounding, Shape, Slot
from factorgraph.messages.gaussian import Gaussian, stack
from factorgraph.models.state_space import Names, linear_gaussian
from factorgraph.nodes import SDE, Normal
from factorgraph.schedules.planning.formulation.evaluation import ports_at
from factorgraph.schedules.planning.formulation.sensors import leaves
from factorgraph.template import Template
from factorgraph.variables import GAP, TIME

if TYPE_CHECKING:
    import xarray as xr

#: A step that is past every lag.
LATE = 2**20


def from_statespace(
    system: Any,
    Q: Any,
    R: Any,
    *,
    dt: Any = None,
    mean: Any = 0.0,
    cov: Any = None,
    names: Names = None,
) -> Graph:
    """Return a SciPy or python-control system as a graph of ``x``, ``u`` and ``y``.

    Parameters
    ----------
    system
        A state-space system or a transfer function. In continuous time it becomes an `SDE`.
    Q, R
        The covariance of the state's noise, per step or in continuous time per unit of time; and
        that of a reading's.
    dt
        The graph's step, which by default is the system's own. A continuous system without one
        takes its steps from the data's times.
    mean, cov, names
        As for `linear_gaussian`.
    """
    if hasattr(system, "to_ss"):
        system = system.to_ss()
    if not all(hasattr(system, part) for part in ("A", "B", "C", "D", "dt")):
        raise GraphError(
            f"from_statespace takes a system of SciPy or python-control, not "
            f"{type(system).__name__}. For plain matrices use models.linear_gaussian."
        )
    A, B, C, D = (np.asarray(getattr(system, part)) for part in "ABCD")
    if not A.size:
        raise GraphError("The system has no state. For a plain gain write Normal(y, D @ u, R).")
    labels = getattr(system, "state_labels", None)
    if names is None and labels != [f"x[{i}]" for i in range(len(A))]:
        names = labels
    prior = {"mean": mean, "cov": cov, "names": names}
    inputs: dict[str, Any] = {"B": B if B.size else None, "D": D if D.any() else None}
    if system.dt:
        own = None if system.dt is True else system.dt
        if own is not None and isinstance(dt, int | float) and not np.isclose(dt, own):
            raise GraphError(f"The system's step is {own:g}, so dt= cannot be {dt:g}.")
        return linear_gaussian(A, Q, C, R, **inputs, **prior, step=own if dt is None else dt)
    g = Graph(step=dt)
    x = g.real("x", len(A) if names is None else names, over=TIME)
    y, drift, reading = g.real("y", len(C), over=TIME), A @ x.prev, C @ x
    if B.size:
        u = g.input("u", B.shape[1], over=TIME)
        drift, reading = drift + B @ u.prev, reading + D @ u if D.any() else reading
    if cov is not None:
        g.add(Normal(x.first, mean, cov))
    return g.add(SDE(x, drift, diffusion=Q), Normal(y, reading, R))


def to_statespace(
    graph: Graph,
    library: Literal["scipy", "control"] = "scipy",
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> Any:
    """Return a linear graph, less its noise, as a `StateSpace` of SciPy or python-control.

    The state holds the hidden variables and the lags that are read, end to end. The outputs are the
    variables that no other depends on, or else the state. The system is continuous if the graph's
    `SDE` has no fixed step. `sizes` and `parameters` are as for `infer`.
    """
    from scipy import linalg, signal

    if library not in ("scipy", "control"):
        raise GraphError(f"The library is 'scipy' or 'control', not {library!r}.")
    template = require_graph(graph).template
    continuous = template.clocked and template.period is None
    found = _matrices(template, sizes, parameters, 1e-9 if continuous else None)
    if found.offset.any():
        raise GraphError(
            "A state-space system has no constant terms, and this graph has. Measure the variables "
            "from an equilibrium, or make the constant an input."
        )
    A, B, n = found.A, found.B, len(found.A)
    if continuous:  # over a step so short that the logarithm undoes it
        step = 0.3e-9 / (abs(A - np.eye(n)).sum() or 1e-9)
        short = _matrices(template, sizes, parameters, step)
        whole = np.vstack([np.hstack([short.A, short.B]), np.eye(n + B.shape[1])[n:]])
        A, B = np.hsplit(linalg.logm(whole)[:n].real / step, [n])
    dt = template.period if isinstance(template.period, int | float) else True
    if library == "scipy":
        return signal.StateSpace(A, B, found.C, found.D, **{} if continuous else {"dt": dt})
    import control

    names = [str(x) for x in found.state.labels]
    states = None if all(map(str.isdigit, names)) else [x.replace(".", "_") for x in names]
    return control.ss(
        A, B, found.C, found.D, 0 if continuous else dt, **{"states": states} if states else {}
    )


def kalman_gain(
    graph: Graph,
    *,
    sizes: Mapping[str, int] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> "xr.DataArray":
    """Return the gain (state, reading) at which a linear graph's filter settles.

    The estimate is ``predicted + gain @ (reading - its prediction)``. The state and the readings
    are those of `to_statespace`, and ``A @ gain`` is the gain of the one-step predictor.
    """
    from scipy.linalg import solve_discrete_are

    template = require_graph(graph).template
    if template.clocked and template.period is None:
        raise GraphError("A steady gain needs a fixed step. Give the graph step=, or the SDE dt=.")
    found = _matrices(template, sizes, parameters, None)
    A, C, Q, R = found.A, found.C, found.Q, found.R
    try:
        P = solve_discrete_are(A.T, C.T, Q, R)
        gain = P @ C.T @ np.linalg.pinv(C @ P @ C.T + R, hermitian=True)
        settles = abs(np.linalg.eigvals(A - A @ gain @ C)).max() < 1 + 1e-7
    except (np.linalg.LinAlgError, ValueError):
        settles = False
    if not settles:
        raise GraphError(
            f"The filter has no steady gain: {found.state.name!r} is not detectable from "
            f"{found.reading.name!r}, or neither has any noise. Add a sensor for the part that "
            "does not decay."
        )
    return labelled(gain, [], found.axes, [found.state, found.reading], "gain")


class _Matrices(NamedTuple):
    """``x.next = A x + B u + N(0, Q)`` and ``y = C x + D u + N(0, R)``, plus an offset."""

    A: np.ndarray
    B: np.ndarray
    C: np.ndarray
    D: np.ndarray
    Q: np.ndarray
    R: np.ndarray
    offset: np.ndarray
    state: Axis
    reading: Axis
    axes: Any


def _matrices(template: Template, sizes: Any, parameters: Any, gap: float | None) -> _Matrices:
    _require_linear(template)
    data = None if gap is None else {TIME: [0.0, gap]}
    length = {TIME: max(2, template.reach.get(TIME, (1,))[0])} if gap is None else {}
    plates = {**length, **(sizes or {})}
    problem = Problem.read(template, data, plates, parameters)
    grounding, outputs = Grounding(problem, Shape.over_time(problem), 2 * LATE), leaves(template)
    steady = [x for x in grounding.instances if TIME in x.factor.dims]
    definers = {each.defines: each for each in steady}
    if None in definers or len(definers) < len(steady):
        raise GraphError("In a state-space system, each variable is the child of one factor.")

    def slots(names: Any) -> list[Slot]:
        return [slot for name in names for slot in grounding.slots(template.variables[name])]

    inputs = slots(k for k, v in template.variables.items() if v.kind == "input" and k != GAP)
    read, state = slots(outputs), list[Slot]()
    mentions = [
        (x.older(-(each.defines not in read)), each) for each in steady for x in each.hidden
    ]
    for slot in slots(k for k in template.variables if k not in outputs and k != GAP):
        lags = [x.lag or 0 for x, _ in mentions if x.current == slot]
        if slot in inputs and min(lags, default=0) < 0:
            raise GraphError(
                f"{slot} moves the state within its own step, which in a state-space system it "
                f"cannot. Let the dynamics read {slot.name}.prev."
            )
        if slot not in inputs and slot.lag is not None and slot not in definers:
            raise GraphError(f"Nothing says how {slot} comes about at each step. Give it a factor.")
        state += [slot.older(lag) for lag in range(slot in inputs, max([0, *lags]) + 1)]
    n, size = (sum(slot.size for slot in x) for x in (state, state + inputs))
    unit = Gaussian.standard(size, "known")
    values = {slot: unit[at] for slot, at in spans({x: x.size for x in state + inputs}).items()}

    def value(slot: Slot) -> Any:
        if slot.name == GAP:
            return problem.values[GAP][-1]
        if slot not in values:
            each, lag = definers[slot.current], slot.lag or 0
            ports = ports_at(problem, each, 1, lambda x: value(x.older(lag)), 0, each.factor.child)
            values[slot] = each.factor.rules.forward(**ports).named(slot)
        return values[slot]

    def parts(vectors: list[Gaussian]) -> tuple[np.ndarray, ...]:
        whole = stack(vectors)
        roots = dict(whole.roots)
        slope = roots.pop("known", np.zeros((size, whole.size))).T
        noise = sum((x.T @ x for x in roots.values()), np.zeros((whole.size,) * 2))
        return slope[:, :n], slope[:, n:], noise, whole.mean

    with np.errstate(all="ignore"):
        A, B, Q, drift = parts([value(slot.older(-1)) for slot in state])
        C, D, R, bias = parts([value(slot) for slot in read or state])
    naming = SlotNaming(template)
    axes = (
        naming.components(tuple(state), "state"),
        naming.components(tuple(read or state), "reading"),
    )
    return _Matrices(A, B, C, D, Q, R, np.append(drift, bias), *axes, problem.axes)


def _require_linear(template: Template) -> None:
    template.require_fixed_parameters("A state-space system")
    if not template.dynamics:
        raise GraphError("A state-space system needs dynamics: a factor that reads .prev.")
    for factor in template.factors:
        moving = any(TIME in which.values.dims for which in factor.coefficients)
        moving |= any(
            ref.variable.name != GAP
            for x in factor.varying
            for ref in x.atoms()
            if hasattr(ref, "variable")
        )
        if moving or not factor.linear or any(x.variable.kind == "discrete" for x in factor.refs):
            raise GraphError(
                f"{factor} is not linear and the same at every step, as a state-space system is."
            )
