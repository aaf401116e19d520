"""Users' nodes, against closed forms, the built-in nodes and scipy's quadrature."""

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import integrate, special, stats
from stepped import STICKY, A, C, Q, R, cart, hmm, readings, switching

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.nodes import Categorical, Node, Normal


class Poisson(Node):
    def log_density(self, count, log_rate):
        return count * log_rate - np.exp(log_rate) - special.gammaln(count + 1)


class Bell(Node):
    child = "out"

    def log_density(self, out, mean, var):
        return -0.5 * ((out - mean) ** 2 / var + np.log(2 * np.pi * var))


class Clutter(Node):
    def tilted(self, y, x):
        m, v = x.mean[0], x.cov[0, 0]
        signal = 0.5 * np.exp(-0.5 * (y - m) ** 2 / (v + 0.1)) / np.sqrt(2 * np.pi * (v + 0.1))
        mass = signal + 0.5 * np.exp(-0.5 * y**2 / 10) / np.sqrt(2 * np.pi * 10)
        share, step = signal / mass, v * (y - m) / (v + 0.1)
        var = v - share * v**2 / (v + 0.1) + share * (1 - share) * step**2
        return np.log(mass), m + share * step, var


class Gain(Node):
    child, linear = "out", True

    def to_out(self, x, matrix, var):
        return matrix @ x, var


class Sensor(Node):
    def to_y(self, x):
        return 2 * x, R

    def to_x(self, y):
        return y / 2, R / 4, -np.log(2)


class Sticky(Node):
    child = "now"

    def to_now(self, before):
        return np.where(np.arange(2) == before, 1.0, 0.0) * 0.7 + np.array([0.2, 0.1])


def single(node, y, mean=0.0, var=1.0, **options):
    g = fg.Graph()
    x = g.real("x")
    return fg.infer(g.add(Normal(x, mean, cov=var), node(g.real("y"), x)), {"y": y}, **options)


def counts_graph(over="time"):
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over=over)
    return g.add(Normal(x.first, 1.0, cov=1.0), Normal(x, x.prev, cov=0.1), Poisson(y, x))


def same(post, expected, atol=1e-7):
    assert_allclose(post.log_evidence, expected.log_evidence, atol=atol)
    for name in set(expected) - {"y"}:
        xr.testing.assert_allclose(post[name].to_dataset(), expected[name].to_dataset(), atol=atol)


@pytest.mark.parametrize(("count", "var"), [(0, 1.0), (3, 4.0), (5000, 25.0), (400, 0.001)])
def test_a_log_density_tilts_a_belief_however_narrow_or_far_it_is(count, var):
    def log_joint(x):
        return stats.norm.logpdf(x, 0, var**0.5) + stats.poisson.logpmf(count, np.exp(x))

    grid = np.linspace(-12, 12, 100_001)
    top = log_joint(grid).max()
    mass, first, second = (
        integrate.simpson(np.exp(log_joint(grid) - top) * grid**k, grid) for k in range(3)
    )
    post = single(Poisson, count, var=var)
    assert_allclose(post.log_evidence, np.log(mass) + top, atol=1e-6)
    assert_allclose(post["x"].mean, first / mass, atol=1e-6)
    assert_allclose(post["x"].var, second / mass - (first / mass) ** 2, rtol=1e-5)
    assert not post.exact


@pytest.mark.parametrize(
    "log_factor",
    [
        lambda x: -np.log1p(((x - 3) / 0.03) ** 2),
        lambda x: np.logaddexp(-0.5 * ((x - 0.3) / 0.01) ** 2, -5.0),
        lambda x: -50 * (4 - (x + 0.3) ** 2) ** 2,
        lambda x: np.where(abs(x - 1.3) < 0.02, 0.0, -np.inf),
    ],
    ids=["heavy tails", "clutter", "two peaks", "thin support"],
)
def test_a_feature_that_is_narrower_than_the_grid_is_resolved(log_factor):
    class Spiky(Node):
        def log_density(self, y, x):
            return log_factor(x)

    grid = np.linspace(-8, 8, 160_001)
    weights = np.exp(log_factor(grid) - grid**2 / 2) * 1e-4 / np.sqrt(2 * np.pi)
    post = single(Spiky, 0.0, schedule=schedules.Filter())
    assert_allclose(post.log_evidence, np.log(weights.sum()), atol=0.01)
    assert_allclose(post["x"].mean, np.average(grid, weights=weights), atol=1e-3)
    assert_allclose(post["x"].var, np.cov(grid, aweights=weights, ddof=0), rtol=0.01)


def test_more_unknowns_than_a_grid_can_hold_are_integrated_by_scattered_points():
    g = fg.Graph()
    x, y = g.real("x", 6), np.linspace(-3, 3, 6)
    g.add(Normal(x, 0.0, cov=1.0), Bell(g.real("y", 6), x, 0.01))
    post = fg.infer(g, {"y": y}, schedules.Filter(), compiled=True)
    assert_allclose(post["x"].mean, y / 1.01, atol=1e-3)
    assert_allclose(post["x"].cov, np.eye(6) / 101, atol=3e-4)
    assert_allclose(post.log_evidence, stats.norm.logpdf(y, 0, 1.01**0.5).sum(), atol=0.01)


class Pair(Node):
    def to_y(self, x, var=R):
        return np.array([1.0, 2.0]) * x, var


@pytest.mark.parametrize(
    "node",
    [Pair, lambda y, x: Bell(y, [[1], [2]] @ x, R), lambda y, x: Gain(y, x, [[1], [2]], R)],
    ids=["port rule", "terms", "linear"],
)
def test_a_missing_component_takes_out_only_itself(node):
    g = fg.Graph()
    x = g.real("x")
    g.add(Normal(x, 0.0, cov=1.0), node(g.real("y", 2), x))
    expected = single(lambda y, x: Normal(y, 2 * x, cov=R), 3.0)
    same(fg.infer(g, {"y": [np.nan, 3.0]}, schedules.Filter()), expected, 1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_a_log_density_serves_as_dynamics_and_as_a_sensor_in_any_units(unit):
    def walk(node):
        g = fg.Graph()
        x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
        g.add(Normal(x.first, 50 * unit, cov=unit**2))
        g.add(node(x, 0.9 * x.prev, 0.1 * unit**2), node(y, x, 0.5 * unit**2))
        return fg.infer(g, {"y": unit * (45 + readings(2))})

    post, expected = walk(Bell), walk(Normal)
    assert_allclose(post["x"].mean, expected["x"].mean, rtol=1e-6)
    assert_allclose(post["x"].cov, expected["x"].cov, rtol=1e-5)
    assert_allclose(post.log_evidence, expected.log_evidence, atol=1e-5)


def test_a_log_density_switches_and_compiles():
    g = fg.Graph()
    s = g.discrete("s", ["calm", "rough"], over="time")
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    g.add(Categorical(s.first, [0.5, 0.5]), Sticky(s, s.prev), Normal(x.first, 0.0, cov=1.0))
    g.add(Normal(x, x.prev, cov=fg.select([0.1, 4.0], s)), Bell(y, x, 0.5))
    data = {"y": np.r_[readings(3), np.nan, 1.0]}
    post = fg.infer(g, data, schedules.Filter(), compiled=True)
    same(post, fg.infer(switching(), data, schedules.Filter()), 1e-6)


def test_a_log_density_of_known_values_is_exact():
    g = fg.Graph()
    s, y = g.discrete("s", ["low", "high"], over="time"), g.real("y", 1, over="time")
    g.add(Categorical(s.first, [0.5, 0.5]), Categorical(s, fg.select(STICKY, s.prev)))
    g.add(Bell(out=y, mean=fg.select([-1.0, 1.0], s), var=1.0))
    data = {"y": readings(8)}
    same(post := fg.infer(g, data), fg.infer(hmm(), data))
    assert post.exact
    assert (fg.most_probable(g, data)["s"] == fg.most_probable(hmm(), data)["s"]).all()


@pytest.mark.parametrize("schedule", [schedules.Filter(), schedules.Loopy()])
def test_tilted_moments_give_the_known_answer_with_clutter(schedule):
    post = single(Clutter, 3.0, schedule=schedule)
    found = [post["x"].mean.item(), post["x"].var.item(), post.log_evidence]
    assert_allclose(found, [0.199872, 1.438532, -3.137268], atol=1e-5)


@pytest.mark.parametrize("prior", [True, False])
def test_a_linear_rule_for_the_child_is_exact_even_after_a_flat_prior(prior):
    g = fg.Graph()
    x, y = g.real("x", ["pos", "vel"], over="time"), g.real("y", 1, over="time")
    g.add(Gain(x, x.prev, A, Q), Gain(y, x, C, R), *[Normal(x.first, 0.0, cov=1.0)] * prior)
    data = {"y": np.r_[readings(5), np.nan]}
    same(post := fg.infer(g, data), fg.infer(cart(prior), data))
    assert post.exact


def test_a_rule_for_each_port_is_used_in_closed_form():
    same(single(Sensor, 3.0), single(lambda y, x: Normal(y, 2 * x, cov=R), 3.0), 1e-12)


def test_a_node_works_in_a_plate_and_a_batch():
    counts = np.array([[1, 4], [2, 3], [0, 5.0]])
    post = fg.infer(counts_graph(("time", "well")), {"y": counts}, schedules.Filter())
    assert_allclose(
        post["x"].mean[0], single(Poisson, 5, 1 + np.log(2))["x"].mean - np.log(2), atol=0.05
    )
    batch = fg.infer(counts_graph(), {"y": xr.DataArray(counts, dims=["time", "site"])})
    assert_allclose(batch["x"].mean[1], fg.infer(counts_graph(), {"y": counts[:, 1]})["x"].mean)


def test_a_missing_reading_leaves_the_node_out_in_a_run_a_stream_and_a_forecast():
    g, counts = counts_graph(), [2.0, np.nan, 4.0, 3.0]
    post = fg.infer(g, {"y": counts}, schedules.Filter())
    assert_allclose(post["x"].var[1], post["x"].var[0] + 0.1)
    assert_allclose(post.log_evidence_by_step[1], 0, atol=1e-12)
    assert_allclose(post["y"].mean_where_proper[:, 0], counts)
    assert_allclose(post.forecast(1)["x"].var[0], post["x"].var[-1] + 0.1)
    live = fg.stream(g)
    assert_allclose([live.update({"y": y})["x"].mean for y in counts], post["x"].mean)
    assert_allclose(live.predict(1)["x"].var[0], post["x"].var[-1] + 0.1)
    assert list(post.to_dataset()) == ["x_mean", "x_cov"]
    with pytest.raises(fg.GraphError, match="does not predict"):
        post.joint("x", "y")


def test_a_node_can_be_stepped_and_its_message_replaced():
    run = fg.start(counts_graph(), {"y": [2, 3, 4]})
    step = run.until(edge="Poisson", time=2)
    assert isinstance(step.source, Poisson)
    assert run.influence()["time"].size == 3
    run.replace(mean=5.0, cov=0.01)
    post = run.finish()
    assert_allclose([post["x"].mean[2], post["x"].var[2]], [[5.0], [0.01]])


def test_a_rule_that_cannot_be_traced_is_called_back_and_says_so():
    class Branching(Node):
        def log_density(self, y, s):
            return stats.norm.logpdf(y, 1.0 if s else -1.0)

    g = hmm()
    g.factors.pop()
    g.add(Branching(g["y"], g["s"]))
    data = {"y": readings(5)}
    with pytest.warns(fg.PerformanceWarning, match="log_density of Branching"):
        same(fg.infer(g, data, compiled=True), fg.infer(hmm(), data))
    assert "log_density" in nodes.check(Branching(g["y"], g["s"]), {"y": 0.3}).untraced


def test_a_node_draws_by_its_childs_rule():
    g = fg.Graph()
    s, x = g.discrete("s", 2, over="time"), g.real("x", 1, over="time")
    g.add(Categorical(s.first, [1, 0]), Sticky(s, s.prev), Normal(x.first, 1.0, cov=0.0))
    drawn = fg.sample(g.add(Gain(x, x.prev, [[2.0]], 0.25)), n=400, sizes={"time": 2}, seed=0)
    assert_allclose(
        [drawn["s"][:, 1].mean(), drawn["x"][:, 1].mean(), drawn["x"][:, 1].std()],
        [0.1, 2, 0.5],
        atol=0.06,
    )


def test_a_misspelt_rule_is_reported_with_the_near_match_and_a_stub():
    class Typo(Node):
        def log_densty(self, y, x):
            return -abs(y - x)

    g = fg.Graph()
    with pytest.raises(fg.MissingRuleError) as error:
        Typo(y=g.real("y"), x=g.real("x"))
    assert "log_densty meant to be log_density" in str(error.value)
    assert "def log_density(self, y, x):" in str(error.value)


def test_too_many_unknowns_for_quadrature_are_refused_with_a_stub():
    g = fg.Graph()
    x, y = g.real("x", 13), g.real("y", 13)
    g.add(Normal(x, 0.0, cov=1.0), Poisson(y, x))
    with pytest.raises(fg.MissingRuleError, match=r"(?s)13 unknown components.*def tilted"):
        fg.infer(g, {"y": np.ones(13)})


def test_wrong_ports_and_wrong_results_are_named():
    class Short(Node):
        def tilted(self, y, x):
            return x.mean, x.cov

    g = fg.Graph()
    with pytest.raises(fg.GraphError, match="ports count, log_rate"):
        Poisson(count=g.real("y"), rate=g.real("x"))
    with pytest.raises(fg.GraphError, match=r"Short.tilted must return \(log_mass"):
        single(Short, 1.0)


def test_the_checker_passes_right_rules_and_names_wrong_ones():
    class Overconfident(Clutter):
        def tilted(self, y, x):
            log_mass, mean, cov = super().tilted(y, x)
            return log_mass, mean, 0.9 * cov

    class Unscaled(Sensor):
        def to_x(self, y):
            return y / 2, R / 4

    class Unnormalised(Bell):
        def log_density(self, out, mean, var):
            return -0.5 * (out - mean) ** 2 / var

    g = fg.Graph()
    x, y, s = g.real("x"), g.real("y"), g.discrete("s", 2, over="time")
    assert nodes.check(Poisson(y, x), {"count": 3}, cases=1)
    assert nodes.check(Clutter(y, x), {"y": 1.0}, cases=1)
    assert nodes.check(Sticky(s, s.prev), cases=1)
    for node, known, rule in [
        (Overconfident(y, x), {"y": 1.0}, "tilted"),
        (Unscaled(y, x), {"y": 1.0}, "to_x"),
        (Unnormalised(y, x, 1.0), {"mean": 0.0}, "log_density"),
    ]:
        report = nodes.check(node, known, cases=1)
        assert rule in [each.rule for each in report.failures]
        assert "FAIL" in repr(report)


def test_a_rule_that_writes_into_its_arguments_harms_no_data():
    class Careless(Node):
        def log_density(self, y, x):
            y -= x
            return -0.5 * (y**2 / R + np.log(2 * np.pi * R))

    same(single(Careless, 2.0), single(lambda y, x: Normal(y, x, cov=R), 2.0))
