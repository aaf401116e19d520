"""One small object of each kind that can be saved, and what to ask of it afterwards.

Run as a script, this writes any kept file that the current format lacks. Never rewrite one.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.nodes import (
    Categorical,
    Cost,
    Dirichlet,
    Nonlinear,
    Normal,
    NormalWishart,
    Regression,
)

KEPT = Path(__file__).parent / "storage" / "kept"
READINGS = [0.0, 0.2, 3.0]
TARGET = np.c_[np.sin(np.arange(9)), np.cos(np.arange(9))]


def walk():
    """The switching random walk whose exact answers for `READINGS` are known."""
    g = fg.Graph()
    s = g.discrete("s", ["calm", "wild"], over="time")
    x, y = g.real("x", ["level"], over="time"), g.real("y", 1, over="time")
    return g.add(
        Categorical(s.first, [3 / 7, 4 / 7]),
        Categorical(s, fg.select([[0.9, 0.1], [0.2, 0.8]], s.prev)),
        Normal(x.first, 0.0, cov=1.0),
        Normal(x, x.prev, cov=fg.select([0.1, 4.0], s)),
        Normal(y, x, cov=fg.Parameter("R", 0.5)),
    )


def sag(x):
    return x - 0.1 * np.sin(x)


def bent():
    g = fg.Graph()
    x, y, u = g.real("x", over="time"), g.real("y", over="time"), g.input("u", over="time")
    return g.add(
        Normal(x.first, 1.0, cov=1.0),
        Normal(x, 0.9 * x.prev + u.prev, cov=0.1),
        Nonlinear(y, sag, x, cov=0.1),
        Cost(x),
        Cost(u, weight=0.1),
    )


def mixture(over):
    g = fg.Graph()
    z, y = g.discrete("z", 2, over=over), g.real("y", 1, over=over)
    weights, parts = g.random("weights"), g.random("parts", over="k")
    return g.add(
        Dirichlet(weights, [1.0, 2.0]),
        Categorical(z, weights),
        NormalWishart(parts, [[-1.0], [1.0]], 1.0, 3.0, 1.0),
        Regression(y, fg.select(parts, z)),
    )


def fed(live, readings, **inputs):
    return [live.update({"y": reading, **inputs}) for reading in readings]


def started(live, **inputs):
    fed(live, READINGS[:2], **inputs)
    return live


def steering(controller, width=1):
    for reading in READINGS[:2]:
        controller.act(np.full(width, reading))
    return controller


def actions(controller, width=1):
    return [controller.act(np.full(width, reading)) for reading in (0.3, -0.1)]


def dated():
    days = pd.date_range("2024-03-30", periods=3, tz="Europe/Paris")
    return fg.infer(walk(), {"y": pd.Series(READINGS, days)}, schedules.Exact())


def episodes():
    rng = np.random.default_rng(0)
    u = rng.normal(size=150)
    y = np.convolve(u, [0.0, 1.0, 0.5])[:150] + rng.normal(0, 0.1, 150)
    return [(y, u)]


#: For each kind: how to make one, and the numbers that it must still give after loading.
def logging():
    """A stream with a step and a labelled prior, that has had a dated, partial reading."""
    g = fg.Graph(step="1D")
    y, theta = g.real("y", ["a", "b"], over="time"), g.random("theta")
    g.add(NormalWishart(theta, pd.Series({"b": 1.0, "a": 0.0}), 1, 4, 1), Regression(y, theta))
    live = fg.stream(g, compiled=False)
    live.update({"y": pd.Series({"a": 2.0, "b": np.nan}, name=pd.Timestamp("2024-03-01"))})
    return live


KINDS = {
    "dated-stream": (
        logging,
        lambda live: (
            live.update({"y": pd.Series([1.0, 3.0], name=pd.Timestamp("2024-03-04"))})["theta"].mean
            * live.time
        ),
    ),
    "graph": (walk, lambda g: fg.infer(g, {"y": READINGS}, schedules.Exact())["x"]),
    "fit": (
        lambda: fg.fit(
            walk(), {"y": READINGS}, iterations=2, tol=0, accelerate=False, compiled=False
        ),
        lambda fit: [fit["R"], fit.log_evidence, fit.graph.parameters["R"].value],
    ),
    "posterior": (dated, lambda post: post.joint("x", "s").cov * post["x"].mean[0].item()),
    "variational-posterior": (
        lambda: fg.infer(mixture("case"), {"y": READINGS}, compiled=False),
        lambda post: np.concatenate([np.ravel(post[name]) for name in post]),
    ),
    "policy": (
        lambda: fg.plan(bent(), "u", 3, {"x": [0.5]}, limits=0.2, compiled=False),
        lambda policy: np.r_[
            np.ravel(policy.gain), np.ravel(policy.path["x"]), policy.nominal_cost
        ],
    ),
    "trace": (
        lambda: fg.start(walk(), {"y": READINGS}).trace(limit=6),
        lambda trace: np.nan_to_num(
            np.concatenate([x.values.ravel() for x in trace.values() if x.dtype == float])
        ),
    ),
    "stream": (
        lambda: started(fg.stream(walk(), lag=1, compiled=False)),
        lambda live: [each["x"] for each in fed(live, [3.0, 1.0])],
    ),
    "online-stream": (
        lambda: started(fg.stream(mixture("time"), compiled=False)),
        lambda live: [each["z"] for each in fed(live, [3.0, 1.0])],
    ),
    "particle-stream": (
        lambda: started(fg.stream(bent(), 0, schedules.Particles(20), compiled=False), u=0.1),
        lambda live: [each["x"] for each in fed(live, [0.5, 1.0], u=0.0)],
    ),
    "controller": (lambda: steering(fg.Controller(bent(), "u", 3, compiled=False)), actions),
    "mosaic": (
        lambda: steering(models.Mosaic(TARGET, dt=0.01, u_max=200.0, seed=0), 2),
        lambda mosaic: actions(mosaic, 2),
    ),
    "linear-model": (
        lambda: models.subspace_id(*episodes()[0], state_dim=2, window=3),
        lambda model: model.A,
    ),
    "path-integral-controller": (
        lambda: steering(
            models.PathIntegralController(models.learn_manifold(episodes(), state_dim=2, modes=2))
        ),
        actions,
    ),
}

if __name__ == "__main__":
    from factorgraph.storage.container import FORMAT

    for kind, (make, ask) in KINDS.items():
        if not any(KEPT.glob(f"*/{kind}.nc")):
            path = KEPT / f"format-{FORMAT}" / f"{kind}.nc"
            path.parent.mkdir(parents=True, exist_ok=True)
            fg.save(make(), path)
            answer = np.asarray(ask(fg.load(path, own=[sag])))
            fg.save({"value": fg.load(path, own=[sag]), "answer": answer}, path)
