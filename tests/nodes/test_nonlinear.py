"""Nonlinear factors against closed forms, a hand-written filter and optimisation."""

import numpy as np
import pytest
from scipy.optimize import minimize

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal
from factorgraph.nodes.nonlinear import Angular, Nonlinear

RULES = [
    {},
    {"points": 1},
    {"iterations": 3},
    {"method": "linearise"},
    {"method": "linearise", "iterations": 3},
]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("unit", [1.0, 1e-12])
def test_a_linear_function_gives_the_kalman_answer_under_every_rule(rule, unit):
    g = fg.Graph()
    x, y = g.real("x", 1, "time"), g.real("y", 1, "time")
    g.add(
        Normal(x.first, 0.0, cov=unit**2),
        Nonlinear(x, lambda x: x, x.prev, cov=3 * unit**2, **rule),
        Nonlinear(y, lambda x: x[0], x, cov=unit**2, **rule),
    )
    post = fg.infer(g, {"y": [None, 5 * unit]})
    np.testing.assert_allclose(post["x"].mean[:, 0] / unit, [1.0, 4.0], rtol=1e-8)
    assert post["x"].cov[1].item() / unit**2 == pytest.approx(0.8)
    assert not post.exact


@pytest.mark.parametrize(
    "reading",
    [
        lambda y, x: Angular(y, x, 4.0, period=360),
        lambda y, x: Nonlinear(y, lambda x: x % 360 - 720, x, cov=4.0, angles=True, period=360),
        lambda y, x: Nonlinear(y, np.copy, x, cov=4.0, angles=0, period=360, iterations=4),
    ],
)
def test_angles_meet_by_the_short_way_round(reading):
    g = fg.Graph()
    x, y = g.real("x", 1, "time"), g.real("y", 1, "time")
    g.add(Angular(x.first, 179.0, 4.0, period=360), Normal(x, x.prev, cov=0.0), reading(y, x))
    for belief in (
        fg.infer(g, {"y": [-177.0]})["x"],
        fg.infer(g, {"y": [None, -177.0]})["x"],
        fg.stream(g).update({"y": -177.0})["x"],
    ):
        np.testing.assert_allclose(belief.mean, -179.0)
        np.testing.assert_allclose(belief.var, 2.0)


def test_sigma_points_give_the_moments_of_a_square_and_a_product():
    g = fg.Graph()
    x, y = g.real("x", 2, "time"), g.real("y", 2, "time")
    g.add(
        Normal(x, [0.0, 2.0], cov=[3.0, 1.0]),
        Nonlinear(y, lambda x: [x[0] ** 2, x[0] * x[1]], x, cov=0.5),
    )
    belief = fg.infer(g, sizes={"time": 1})["y"]
    np.testing.assert_allclose(belief.mean[0], [3.0, 0.0], atol=1e-12)
    np.testing.assert_allclose(belief.cov[0], np.diag([18.5, 15.5]), atol=1e-12)


def polar(x):
    return np.array([np.hypot(x[0], x[1]), np.arctan2(x[1], x[0])])


def test_iterated_linearisation_finds_the_mode_across_the_cut():
    mean, reading, noise = np.array([-3.0, 1.0]), np.array([4.0, -3.0]), np.array([0.01, 0.001])
    g = fg.Graph()
    x, y = g.real("x", 2, "time"), g.real("y", ["range", "bearing"], "time")
    options = {"method": "linearise", "iterations": 12, "angles": "bearing"}
    g.add(Normal(x, mean, cov=1.0), Nonlinear(y, polar, x, cov=noise, **options))

    def surprise(x):
        gap = polar(x) - reading
        gap[1] = np.angle(np.exp(1j * gap[1]))
        return ((x - mean) ** 2).sum() + (gap**2 / noise).sum()

    best = minimize(surprise, [-4, -0.5], tol=1e-12).x
    np.testing.assert_allclose(fg.infer(g, {"y": [reading]})["x"].mean[0], best, atol=1e-6)


def swing(x, u, length):
    return np.array([x[0] + 0.1 * x[1], x[1] - 0.1 * (9.81 / length * np.sin(x[0]) - u[0])])


def in_place(x, u, length):
    x[:] = swing(x, u, length) if length > 0 else 0
    return x


@pytest.mark.parametrize(("function", "compiled"), [(swing, True), (in_place, None)])
def test_linearising_is_the_extended_kalman_filter(function, compiled):
    rng = np.random.default_rng(0)
    ys, us = rng.normal(0.5, 0.2, 12), rng.normal(size=12)
    g = fg.Graph()
    x, u, y = g.real("x", 2, "time"), g.input("u", 1, "time"), g.real("y", 1, "time")
    length = fg.Parameter("length", 1.0)
    g.add(
        Normal(x.first, [1.0, 0.0], cov=0.1),
        Nonlinear(x, function, x.prev, u.prev, length, cov=0.01, method="linearise"),
        Nonlinear(y, np.sin, x[0], cov=0.04, method="linearise"),
    )
    post = fg.infer(
        g, {"y": ys, "u": us}, schedules.Filter(), parameters={"length": 2.0}, compiled=compiled
    )
    m, V = np.array([1.0, 0.0]), 0.1 * np.eye(2)
    for t, reading in enumerate(ys):
        if t:
            F = np.array([[1, 0.1], [-0.981 / 2 * np.cos(m[0]), 1]])
            m, V = swing(m, us[t - 1 : t], 2.0), F @ V @ F.T + 0.01 * np.eye(2)
        h = np.array([np.cos(m[0]), 0])
        gain = V @ h / (h @ V @ h + 0.04)
        m, V = m + gain * (reading - np.sin(m[0])), V - np.outer(gain, h @ V)
        np.testing.assert_allclose(
            post["x"].mean[t], m, rtol=0, atol=1e-8 if function is in_place else 1e-13
        )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tangent_follows_a_changed_gain_even_where_the_value_does_not(compiled):
    gain, g = [2.0], fg.Graph()
    x, y = g.real("x", 1, "time"), g.real("y", 1, "time")
    g.add(Normal(x, 0.0, 1.0), Nonlinear(y, lambda x: gain[0] * x, x, cov=0.0, method="linearise"))
    for gain[0] in (2.0, 3.0):
        assert fg.infer(g, sizes={"time": 1}, compiled=compiled)["y"].cov.item() == gain[0] ** 2


def test_a_function_of_a_mode_equals_the_switching_linear_model():
    slopes, data = np.array([0.9, -0.5]), {"y": [0.3, 1.0, -0.8, 0.2]}

    def solved(move):
        g = fg.Graph()
        s, x, y = g.discrete("s", 2, "time"), g.real("x", 1, "time"), g.real("y", 1, "time")
        g.add(Categorical(s, [0.6, 0.4]), Normal(x.first, 0, 1), move(s, x), Normal(y, x, 0.2))
        return fg.infer(g, data)

    ours = solved(lambda s, x: Nonlinear(x, lambda x, k: (0.9 - 1.4 * k) * x, x.prev, s, cov=0.1))
    linear = solved(lambda s, x: Normal(x, fg.select(slopes, s) * x.prev, 0.1))
    np.testing.assert_allclose(ours["s"].probs, linear["s"].probs, atol=1e-10)


def test_samples_follow_the_function():
    g = fg.Graph()
    x = g.real("x", 1, "time")
    g.add(Normal(x.first, 0.2, cov=0), Nonlinear(x, lambda x: 3 * x * (1 - x), x.prev, cov=0))
    drawn = fg.sample(g, sizes={"time": 3}, seed=0)["x"][:, 0]
    np.testing.assert_allclose(drawn, [0.2, 0.48, 0.7488])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda y, x: Nonlinear(y, np.sin, x), "cov="),
        (lambda y, x: Nonlinear(y, np.sin, x, cov=1, method="ukf"), "no method"),
        (lambda y, x: Nonlinear(y, np.sin, x, cov=1, angles="yaw"), "no component"),
        (lambda y, x: Nonlinear(y, np.sin, x, cov=1), "returns shape"),
        (lambda y, x: Nonlinear(y, lambda x: x[[0, 3]], x, cov=1), "fails on"),
        (lambda y, x: Angular(y, x, cov=1), "sizes"),
    ],
)
def test_a_malformed_factor_is_refused(make, words):
    g = fg.Graph()
    x, y = g.real("x", 3, "time"), g.real("y", 2, "time")
    with pytest.raises(fg.FactorGraphError, match=words):
        fg.infer(g.add(Normal(x, 0, 1), make(y, x)), sizes={"time": 1})


def test_a_smoother_goes_along_the_filters_lines_without_fitting_them_again():
    def move(x, u):
        calls.append(1)
        return np.array([[0.9, 0.2], [-0.1, 0.8]]) @ x + u

    def solved(dynamics, schedule=None):
        g = fg.Graph()
        x, u, y = g.real("x", 2, "time"), g.input("u", 2, "time"), g.real("y", 1, "time")
        g.add(Normal(x.first, 0.0, 1.0), dynamics(x, u), Normal(y, x[0], 0.2))
        data = {"y": [0.3, np.nan, -0.8, 0.2], "u": np.arange(8.0).reshape(4, 2)}
        calls.clear()
        return fg.infer(g, data, schedule, compiled=False)["x"], len(calls)

    def bent(x, u):
        return Nonlinear(x, move, x.prev, u.prev, cov=0.1)

    calls = []
    (found, count), (_, filtering) = solved(bent), solved(bent, schedules.Filter())
    exact, _ = solved(lambda x, u: Normal(x, [[0.9, 0.2], [-0.1, 0.8]] @ x.prev + u.prev, 0.1))
    assert count == filtering > 0
    np.testing.assert_allclose(found.mean, exact.mean, atol=1e-12)
    np.testing.assert_allclose(found.cov, exact.cov, atol=1e-12)
