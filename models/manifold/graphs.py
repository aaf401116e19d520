"""The graphs behind a learned manifold: switching linear dynamics, and their variants."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from factorgraph.expressions import Parameter, select
from factorgraph.graph import Graph
from factorgraph.models.identification.atlas import Atlas
from factorgraph.models.identification.projection import Projection
from factorgraph.nodes import (
    Categorical,
    MatrixNormalWishart,
    Nonlinear,
    Normal,
    NormalWishart,
    PointWeights,
    Regression,
    SoftmaxGate,
)
from factorgraph.variables import Variable

#: The variance of the first state of an episode. States have about unit variance over the data.
START = 2.0


def collapse(arrays: Mapping[str, Any]) -> str:
    """Return how to collapse: a gated mode says nothing more once the state is known."""
    return "gpb2" if "P" in arrays else "gpb1"


def plant(arrays: Mapping[str, np.ndarray], outputs: Any = (), inputs: Any = ()) -> Graph:
    """Return the model, with a `Parameter` for each array, and any names; see `ManifoldModel`."""
    g, p = _declared(arrays, outputs, inputs)
    s, x = g["s"], g["x"]
    return g.add(
        Categorical(s.first, _first_mode(arrays)),
        Normal(x.first, 0.0, cov=START),
        _switching(g, p, p.get("P")),
        Normal(x, _dynamics(g, p), cov=p["Q"]),
        *_sensing(g, p, p["R"]),
    )


def recordings(arrays: Mapping[str, np.ndarray]) -> Graph:
    """Return the model for episodes laid end to end, which start afresh where ``fresh`` is 1.

    One sequence needs one compiled kernel, whatever the episodes' lengths.
    """
    g, p = _declared(arrays)
    s, x, fresh = g["s"], g["x"], g.discrete("fresh", 2, over="time")
    first = _first_mode(arrays)
    rows = select([p["P"], np.tile(first, (len(first), 1))], fresh) if "P" in p else None
    noise = select([p["Q"], START * np.eye(x.size)], fresh)
    return g.add(
        Categorical(s.first, first),
        Normal(x.first, 0.0, cov=START),
        _switching(g, p, rows),
        Normal(x, select([1.0, 0.0], fresh) * _dynamics(g, p), cov=noise),
        *_sensing(g, p, p["R"]),
    )


def free_run(arrays: Mapping[str, np.ndarray], low: np.ndarray, high: np.ndarray) -> Graph:
    """Return the model without sensor noise, and with its state kept between `low` and `high`.

    Beyond the data a local model can be unstable, and one path that diverges spoils an average.
    The parameters ``mode``, ``mean`` and ``cov`` are the belief to start from.
    """
    g, p = _declared(arrays)
    s, x = g["s"], g["x"]
    unbounded = g.real("unbounded", x.size, over="time")
    mean, cov = Parameter("mean", np.zeros(x.size)), Parameter("cov", np.eye(x.size))
    return g.add(
        Categorical(s.first, Parameter("mode", _first_mode(arrays))),
        Normal(unbounded.first, mean, cov=cov),
        _switching(g, p, p.get("P")),
        Normal(unbounded, _dynamics(g, p), cov=p["Q"]),
        Nonlinear(x, np.clip, unbounded, low, high, cov=0.0),
        *_sensing(g, p, 0.0),
    )


def regressions(n: int, m: int, components: int, gated: bool) -> Graph:
    """Return the variational mixture of regressions of a state on the last state and input.

    With `gated` each component also claims a region of the last state. The priors are for
    standardised data, and a component that is left with two samples or fewer is pruned.
    """
    g = Graph()
    s = g.discrete("s", components, over="step")
    before, after = g.real("before", n, over="step"), g.real("after", n, over="step")
    inputs = [g.input("u", m, over="step")] if m else []
    weights, line = g.random("weights"), g.random("line", over="component")
    g.add(
        PointWeights(weights, prune=2.0),
        Categorical(s, weights),
        MatrixNormalWishart(line, mean=0.0, precision=0.01, dof=n + 2, scatter=0.02 * (n + 2)),
        Regression(after, select(line, s), on=[before, *inputs, 1.0]),
    )
    if gated:
        region = g.random("region", over="component")
        g.add(
            NormalWishart(region, mean=0.0, precision=0.01, dof=n + 2, scatter=0.2),
            Regression(before, select(region, s)),
        )
    return g


def lifted(arrays: Mapping[str, np.ndarray], projection: Projection) -> dict[str, np.ndarray]:
    """Return the arrays of a model of readings as those of the outputs behind them."""
    C, d = projection.lift @ arrays["C"], projection.outputs(arrays["d"])
    through = {"D": projection.lift @ arrays["D"]} if "D" in arrays else {}
    return {**arrays, **through, "C": C, "d": d, "R": projection.noise(arrays["R"])}


def charted(arrays: Mapping[str, np.ndarray], atlas: Atlas) -> dict[str, np.ndarray]:
    """Return the arrays of a model of points on an atlas, with an output matrix for each chart."""
    C, d = arrays["C"], arrays["d"]
    sensing = {"C": atlas.C @ C, "d": atlas.C @ d + atlas.d, "R": atlas.R}
    return {**arrays, **sensing, "chart": atlas.gate @ C, "chart_bias": atlas.gate @ d + atlas.bias}


def _declared(
    arrays: Mapping[str, np.ndarray], outputs: Any = (), inputs: Any = ()
) -> tuple[Graph, dict[str, Parameter]]:
    g, (modes, n) = Graph(), arrays["b"].shape
    g.discrete("s", modes, over="time")
    g.real("x", n, over="time")
    g.real("y", outputs or arrays["d"].shape[-1], over="time")
    if "B" in arrays:
        g.input("u", inputs or arrays["B"].shape[-1], over="time")
    if "chart" in arrays:
        g.discrete("r", len(arrays["chart"]), over="time")
    return g, {name: Parameter(name, array) for name, array in arrays.items()}


def _first_mode(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    live = arrays["P"].any(0) if "P" in arrays else np.ones(len(arrays["b"]))
    return live / live.sum()


def _gate(mode: Variable, by: Any, weights: Parameter, bias: Parameter) -> SoftmaxGate:
    return SoftmaxGate(mode, by, weights, bias, points=2 * by.variable.size)


def _switching(g: Graph, p: Mapping[str, Parameter], rows: Any) -> Any:
    if rows is not None:
        return Categorical(g["s"], select(rows, g["s"].prev))
    return _gate(g["s"], g["x"].prev, p["gate"], p["gate_bias"])


def _dynamics(g: Graph, p: Mapping[str, Parameter]) -> Any:
    s, x = g["s"], g["x"]
    drift = select(p["A"], s) @ x.prev + select(p["b"], s)
    if "B" not in p:
        return drift
    return drift + (select(p["B"], s) if p["B"].value.ndim == 3 else p["B"]) @ g["u"].prev


def _sensing(g: Graph, p: Mapping[str, Parameter], noise: Any) -> list[Any]:
    x, y = g["x"], g["y"]
    if "chart" not in p:
        reading = p["C"] @ x + p["d"]
        return [Normal(y, reading + p["D"] @ g["u"] if "D" in p else reading, cov=noise)]
    r = g["r"]
    return [
        _gate(r, x, p["chart"], p["chart_bias"]),
        Normal(y, select(p["C"], r) @ x + select(p["d"], r), cov=noise),
    ]
