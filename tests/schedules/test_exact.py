"""`Exact` on graphs of any shape: known answers, hard inputs, refusals and the route it takes."""

import itertools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.layout import elimination_order
from factorgraph.nodes import Categorical, Normal, Table
from factorgraph.schedules.junction.gaussian import cliques

TREE = schedules.JunctionTree()
either_executor = pytest.mark.parametrize("compiled", [False, True])


def grid_edges(side):
    index = np.arange(side * side).reshape(side, side)
    return np.r_[index[:, :-1].flat, index[:-1].flat], np.r_[index[:, 1:].flat, index[1:].flat]


def ring(n=5, seed=0):
    """Return a loop of three-state variables, and its joint table."""
    tables, g = np.random.default_rng(seed).random((n, 3, 3)), fg.Graph()
    x = [g.discrete(f"x{i}", 3) for i in range(n)]
    g.add(*(Table([x[i], x[(i + 1) % n]], tables[i]) for i in range(n)))
    operands = itertools.chain(*((tables[i], [i, (i + 1) % n]) for i in range(n)))
    return g, np.einsum(*operands, list(range(n)))


def test_an_observed_variable_links_slices_in_a_template_and_unrolled():
    def factors(a0, b0, a1, b1):
        def rows(p):
            return np.stack([1 - np.array(p), p], -1)

        return (
            Categorical(a0, rows(0.3)),
            Categorical(b0, fg.select(rows([0.2, 0.9]), a0)),
            Categorical(a1[0], fg.select(rows([0.1, 0.8]), a1[1])),
            Categorical(b1[0], fg.select(rows([[0.1, 0.4], [0.6, 0.95]]), a1[0], b1[1])),
        )

    g, h = fg.Graph(), fg.Graph()
    a, b = (g.discrete(name, 2, over="time") for name in "AB")
    g.add(*factors(a.first, b.first, (a, a.prev), (b, b.prev)))
    a0, b0, a1, b1 = (h.discrete(name, 2) for name in ("A0", "B0", "A1", "B1"))
    h.add(*factors(a0, b0, (a1, a0), (b1, b0)))
    template, unrolled = fg.infer(g, {"B": [1, None]}, TREE), fg.infer(h, {"B0": 1})
    expected = [0.658537, 0.560976, 0.708537]
    assert_allclose([*template["A"].probs[:, 1], template["B"].probs[1, 1]], expected, atol=1e-6)
    assert_allclose([unrolled[name].probs[1] for name in ("A0", "A1", "B1")], expected, atol=1e-6)


@either_executor
@pytest.mark.parametrize("wire", [False, True])
def test_impossible_evidence_is_named_without_what_is_innocent(wire, compiled):
    g = fg.Graph()
    switch, lamp, door = (g.discrete(name, ["off", "on"]) for name in ("switch", "lamp", "door"))
    chain = [switch, *([g.discrete("wire", 2)] if wire else []), lamp]
    g.add(Categorical(switch, [0.5, 0.5]), Categorical(door, [0.5, 0.5]))
    g.add(*(Categorical(b, fg.select(np.eye(2), a)) for a, b in itertools.pairwise(chain)))
    for call in (fg.infer, fg.most_probable):
        with pytest.raises(fg.ImpossibleEvidenceError) as error:
            call(g, {"switch": "on", "lamp": "off", "door": "on"}, compiled=compiled)
        assert "switch = 'on'" in str(error.value) and "lamp = 'off'" in str(error.value)
        assert "door" not in str(error.value)
    lamps = xr.DataArray(["on", "off"], dims="case")
    with pytest.raises(fg.ImpossibleEvidenceError, match="at case 1"):
        fg.infer(g, {"switch": "on", "lamp": lamps}, compiled=compiled)


def test_the_joint_map_is_not_the_marginal_modes():
    g = fg.Graph()
    g.add(Table([g.discrete("a", 2), g.discrete("b", 2)], [[0.35, 0.05], [0.3, 0.3]]))
    best, post = fg.most_probable(g), fg.infer(g)
    assert [best["a"], best["b"]] == [0, 0] and best.log_weight == pytest.approx(np.log(0.35))
    assert [np.argmax(np.asarray(post[name])) for name in "ab"] == [1, 0]


@either_executor
def test_a_mode_that_is_twenty_thousand_nats_behind_recovers(compiled):
    g = fg.Graph()
    s, y = g.discrete("s", 2, over="time"), g.real("y", 1, over="time")
    g.add(Categorical(s.first, [0.5, 0.5]), Categorical(s, fg.select(np.eye(2), s.prev)))
    g.add(Normal(y, fg.select([0.0, 10.0], s), cov=1.0))
    post = fg.infer(g, {"y": np.repeat([0.0, 10.0], 400)}, TREE, compiled=compiled)
    assert_allclose(post["s"].probs, 0.5)
    assert post.log_evidence == pytest.approx(-20735.150827, abs=1e-6)


@either_executor
def test_weights_past_the_range_of_a_float_and_exact_zeros_survive(compiled):
    g = fg.Graph()
    hub, leaf = g.discrete("hub", 3), g.discrete("leaf", 2, over="k")
    g.add(Table([hub, leaf], [[1e200, 1e200], [1e200, 1e200], [0, 0]]))
    post = fg.infer(g, schedule=TREE, sizes={"k": 1200}, compiled=compiled)
    assert post.log_evidence == pytest.approx(np.log(2) + 1200 * np.log(2e200))
    assert np.asarray(post["hub"]).tolist() == [0.5, 0.5, 0.0]


def test_any_pattern_of_evidence_gets_the_right_answer_on_first_and_later_calls():
    g, joint = ring()
    for i, j in [*itertools.combinations(range(1, 5), 2)] * 2:
        post = fg.infer(g, {f"x{i}": 2, f"x{j}": 0})
        cut = joint.take([2], i).take([0], j)
        assert post.log_evidence == pytest.approx(np.log(cut.sum()))
        assert_allclose(post["x0"], cut.sum((1, 2, 3, 4)) / cut.sum())
        assert np.asarray(post[f"x{i}"]).tolist() == [0, 0, 1]
    assert fg.bind(g, {"x1": 0}) is fg.bind(g, {"x1": 2})


def test_soft_evidence_is_a_table_whose_parameter_changes_by_the_call():
    g, joint = ring()
    g.add(Table(g["x3"], fg.Parameter("likelihood", np.ones(3))))
    soft = fg.infer(g, parameters={"likelihood": [0.1, 0.0, 0.6]})
    for post, weights in ((soft, [0.1, 0.0, 0.6]), (fg.infer(g), np.ones(3))):
        expected = np.einsum("abcde,d->ac", joint, weights)
        assert_allclose(post.joint("x0", "x2").probs, expected / expected.sum())


def test_parts_that_are_apart_or_trivial_each_count_in_the_evidence():
    g, joint = ring()
    only, alone, _ = g.discrete("only", 1), g.discrete("alone", 4), g.real("unread")
    g.add(Table([only, g["x0"]], [[2.0, 2.0, 2.0]]), Normal(g.real("y"), 0.0, cov=1.0))
    post = fg.infer(g, {"y": 0.0}, TREE)
    assert post.log_evidence == pytest.approx(np.log(joint.sum() * 2 * 4 / np.sqrt(2 * np.pi)))
    assert_allclose(post.joint(only, alone).probs, [[0.25] * 4])
    assert np.isinf(post["unread"].var).all()
    assert fg.infer(fg.Graph()).log_evidence == 0


def test_the_compiled_kernel_agrees_with_numpy_on_tables_of_many_blocks():
    rng, g = np.random.default_rng(0), fg.Graph()
    x = [g.discrete(f"x{i}", n) for i, n in enumerate([300, 2, 3, 5, 2, 7, 3, 2, 4, 2])]
    for a, b in itertools.combinations(x, 2):
        if rng.random() < 0.6:
            g.add(Table([b, a], rng.random((b.size, a.size)) ** 3))
    slow, quick = (fg.infer(g, compiled=compiled) for compiled in (False, True))
    assert quick.log_evidence == pytest.approx(slow.log_evidence, abs=1e-10)
    for variable in x:
        assert_allclose(quick[variable], slow[variable], atol=1e-12)


def test_a_modes_normaliser_counts():
    g = fg.Graph()
    s, x, y = g.discrete("s", ["quiet", "loud"]), g.real("x"), g.real("y")
    g.add(Categorical(s, [0.5, 0.5]), Normal(x, 0, cov=1), Normal(y, x, cov=fg.select([1, 17], s)))
    post = fg.infer(g, {"y": 0.0}, TREE)
    assert_allclose([post["s"].probs[0], post.log_evidence], [0.75, -1.670977], atol=1e-6)


def test_one_component_may_be_missing():
    g = fg.Graph()
    x, y = g.real("x"), g.real("y", 2)
    g.add(Normal(x, 0, cov=1), Normal(y, np.ones((2, 1)) @ x, cov=1))
    post = fg.infer(g, {"y": [3, np.nan]}, TREE)
    found = [post["x"].mean.item(), post["x"].var.item(), post.log_evidence]
    assert_allclose(found, [1.5, 0.5, -3.515512], atol=1e-6)


def test_zero_noise_and_an_exact_reading():
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x.first, 0, cov=1), Normal(x, np.array([[1, 1], [0, 1]]) @ x.prev, cov=0))
    g.add(Normal(y, x[0], cov=xr.DataArray([0.0, 1.0], dims="time")))
    post = fg.infer(g, {"y": [1, 4]}, TREE)
    found = [*post["x"].mean[0], *post["x"].var[0], post.log_evidence]
    assert_allclose(found, [1, 1.5, 0, 0.5, -4.934451], atol=1e-6)


def test_exact_readings_must_agree_and_count_once():
    g = fg.Graph()
    x, y = g.real("x"), g.real("y", 1, over="sensor")
    g.add(Normal(x, 0, cov=1), Normal(y, x, cov=0))
    assert fg.infer(g, {"y": [1, 1]}, TREE).log_evidence == pytest.approx(-1.418939, abs=1e-6)
    with pytest.raises(fg.ImpossibleEvidenceError, match=r"y.at\(1\) = \[2.0\]"):
        fg.infer(g, {"y": [1, 2]}, TREE)


def test_a_level_that_nothing_pins_is_named():
    g = fg.Graph()
    x0, x1 = g.real("x0"), g.real("x1")
    g.add(Normal(x1 - x0, 2, cov=1), Normal(g.real("gap"), x1 - x0, cov=1))
    post = fg.infer(g, schedule=TREE)
    assert_allclose([post["gap"].mean, post["gap"].var], 2)
    for ask in (lambda: post["x0"].mean, lambda: post.log_evidence, post.sample):
        with pytest.raises(fg.ImproperError, match=r"x[01].*direction"):
            ask()


@pytest.mark.parametrize("unit", [1.0, 1e-30])
@pytest.mark.parametrize("few", [0, 10**6])
def test_a_grid_with_a_flat_prior_and_exact_pixels_matches_its_dense_precision(
    unit, few, monkeypatch
):
    monkeypatch.setattr(cliques, "FEW_SITES", few)
    rng, (a, b), g = np.random.default_rng(0), grid_edges(14), fg.Graph()
    x = g.real("x", 1, over="pixel")
    g.add(Normal(x.at(a), x.at(b), cov=0.5 * unit**2))
    assert np.isinf(fg.infer(g)["x"].var).all()
    seen, values = rng.random(196) < 0.05, rng.normal(size=196)
    post = fg.infer(g, {"x": np.where(seen, values * unit, np.nan)})
    steps = np.eye(196)[a] - np.eye(196)[b]
    precision = steps.T @ steps / 0.5
    cov = np.linalg.inv(precision[~seen][:, ~seen])
    assert_allclose(
        post["x"].mean[~seen, 0] / unit, -cov @ precision[~seen][:, seen] @ values[seen]
    )
    assert_allclose(post["x"].var[~seen, 0] / unit**2, cov.diagonal())
    assert not post["x"].var[seen].any()


def test_a_nearly_exact_relation_does_not_swamp_the_other_factors():
    g = fg.Graph()
    a, b, y = g.real("a"), g.real("b"), g.real("y")
    g.add(Normal(a, 1, cov=1), Normal(b, a, cov=1e-40), Normal(y, b, cov=1))
    post = fg.infer(g, {"y": 3.0}, TREE)
    assert_allclose([post["a"].mean, post["b"].mean, post["b"].var], [[2], [2], [0.5]], rtol=1e-12)


@pytest.mark.parametrize(("now", "before"), [(1, 3), (3, 1)])
def test_exact_readings_that_explode_in_one_direction_still_give_beliefs_and_samples(now, before):
    n, g = 50, fg.Graph()
    e, y = g.real("e", 1, over="time"), g.real("y", 1, over="time")
    g.add(Normal(e, 0, cov=1), Normal(y, now * e + before * e.prev, cov=0))
    readings = np.random.default_rng(0).normal(size=n)
    H = (now * np.eye(n) + before * np.eye(n, k=-1))[1:]
    gain = np.linalg.solve(H @ H.T, H).T
    mean, var = gain @ readings[1:], 1 - (gain @ H).diagonal()
    post = fg.infer(g, {"y": readings}, TREE)
    assert_allclose([post["e"].mean[:, 0], post["e"].var[:, 0]], [mean, var], atol=1e-10)
    evidence = -0.5 * (mean @ mean + np.linalg.slogdet(2 * np.pi * H @ H.T)[1])
    assert_allclose(
        [post.log_evidence, fg.most_probable(g, {"y": readings}, TREE).log_weight], evidence
    )
    draws = post.sample(2000, seed=0)["e"].values[..., 0]
    assert_allclose([draws.mean(0), draws.var(0)], [mean, var], atol=0.1)


def test_a_sweep_is_found_for_a_grid_where_greedy_orders_are_far_wider():
    order = elimination_order.search(np.column_stack(grid_edges(18)).tolist(), [2] * 18**2)
    assert len(order.largest) == 19 and sorted(order.variables) == list(range(18**2))


def test_what_cannot_fit_is_refused_with_its_size_and_the_cure():
    (a, b), g, h = grid_edges(40), fg.Graph(), fg.Graph()
    x = g.discrete("x", 2, over="pixel")
    g.add(Table([x.at(a), x.at(b)], [[2, 1], [1, 2]]))
    s, level = h.discrete("s", 2, over="k"), h.real("level")
    h.add(Normal(h.real("y", 1, over="k"), level, cov=fg.select([1, 9], s)))
    for graph, data in ((g, {}), (h, {"y": np.zeros(50)})):
        with pytest.raises(fg.TooLargeError, match=r"clique of \d+ var.*GB.*schedules.Loopy\(\)"):
            fg.infer(graph, data)
    # Evidence on every other row cuts the grid into strips.
    assert fg.infer(g, {"x": np.where(np.arange(1600) // 40 % 2, 0, None)}).exact


def test_unobserved_findings_do_not_count_toward_the_size_of_the_tree():
    g, prior = fg.Graph(), np.array([0.9, 0.1])
    causes = [g.discrete(f"cause{i}", 2) for i in range(45)]
    P = np.random.default_rng(0).dirichlet([1, 1], (2, 2))
    g.add(*(Categorical(cause, prior) for cause in causes))
    for (i, a), (j, b) in itertools.combinations(enumerate(causes), 2):
        g.add(Categorical(g.discrete(f"f{i}_{j}", 2), fg.select(P, a, b)))
    g.add(Normal(g.real("level"), fg.select([0.0, 2.0], g["f1_2"]), 1.0))
    truth = np.einsum("a,b,c,ab,bcf->af", prior, prior, prior, P[..., 1], P)
    for post in (fg.infer(g, {"f0_1": 1}), fg.start(g, {"f0_1": 1}).finish()):
        assert post.exact and post.log_evidence == pytest.approx(np.log(truth.sum()))
        assert_allclose(post["cause0"], truth.sum(1) / truth.sum())
        assert_allclose(post.joint("cause0", "f1_2").probs, truth / truth.sum())
        assert_allclose(post["level"].mean, 2 * truth[:, 1].sum() / truth.sum())
    with pytest.raises(fg.TooLargeError):
        fg.most_probable(g, {"f0_1": 1})


def test_a_wide_frontier_is_no_obstacle_when_the_unrolled_graph_is_easy():
    def chains(over):
        g = fg.Graph()
        z, s, y = g.discrete("z", 2), g.discrete("s", 2, over), g.real("y", 1, over)
        g.add(Categorical(s, fg.select([[0.9, 0.1], [0.2, 0.8]], s.prev)))
        return g.add(Normal(y, fg.select([[0, 1], [0, 2]], z, s), cov=1))

    readings = np.random.default_rng(0).normal(size=(4, 50))
    post = fg.infer(chains(("time", "unit")), {"y": readings})
    batch, one = xr.DataArray(readings, dims=("time", "unit")), chains("time")
    logs = [fg.infer(one, {"y": batch, "z": z}, TREE).log_evidence.sum() for z in (0, 1)]
    assert post.exact and post.log_evidence == pytest.approx(np.logaddexp(*logs))


def test_every_message_can_be_stepped_and_read():
    g, _ = ring(3)
    x, y = g.real("x", ["pos", "vel"]), g.real("y")
    g.add(Normal(x, fg.select(np.eye(3, 2), g["x0"]), cov=1), Normal(y, x["pos"], cov=1))
    run = fg.start(g, {"y": 0.3}, TREE)
    messages = [step.message for step in iter(run.step, None)]
    assert len(messages) == len(str(fg.bind(g, {"y": 0.3}, TREE)).splitlines())
    post = fg.infer(g, {"y": 0.3}, TREE)
    assert_allclose(messages[-1]["probs"], post["x0"].probs)
    assert_allclose(messages[-1]["mean"].sel(x="vel"), post.given("x0")["x"].mean.sel(x="vel"))
    assert pickle.loads(pickle.dumps(run.finish())).log_evidence == pytest.approx(post.log_evidence)


def test_a_small_network_answers_without_a_compiler():
    script = (
        "import sys, factorgraph as fg; from factorgraph.nodes import Table; g = fg.Graph()\n"
        "g.add(Table([g.discrete('a', 2), g.discrete('b', 2)], [[1, 2], [3, 4]])); fg.infer(g)\n"
        "assert 'numba' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_exact_refuses_a_factor_that_it_could_only_approximate():
    g = fg.Graph()
    a, b = g.real("a"), g.real("b")
    g.add(Normal(a, 0, 1), Normal(b, 0, 1), nodes.GreaterThan(a, b))
    with pytest.raises(fg.ScheduleError, match=r"GreaterThan\(a, b\) has no exact rule"):
        fg.infer(g, schedule=schedules.Exact())
