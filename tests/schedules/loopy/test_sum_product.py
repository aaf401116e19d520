"""Messages on the graph's own edges are the textbook's, under each schedule that has them."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from stepped import cart, hmm, readings, smoother, switching
from textbook import DiscreteTree, GaussianTree, edges

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal, Table
from factorgraph.schedules.custom import Repeat

SUM_PRODUCT = schedules.SumProduct()
WITH_EDGES = [SUM_PRODUCT, schedules.Loopy(damping=0), schedules.ExpectationPropagation(tol=1e-12)]
SEEDS = st.integers(0, 10**6)
FEW = settings(max_examples=8)


def finished(*arguments, start=fg.start):
    run = start(*arguments, compiled=False)
    return run, run.finish()


def same_beliefs(one, other, atol=1e-9):
    for name in other:
        xr.testing.assert_allclose(one[name].to_dataset(), other[name].to_dataset(), atol=atol)
    assert_allclose(one.log_evidence, other.log_evidence, atol=atol)


def row(count, closed=False):
    g, rng = fg.Graph(), np.random.default_rng(0)
    v = [g.discrete(name, ["no", "yes"]) for name in "abcd"[:count]]
    pairs = list(zip(v, v[1:] + v[:1], strict=True))[: count - (not closed)]
    factors = [Table(v[0], [0.3, 0.7]), *(Table(list(x), rng.random((2, 2))) for x in pairs)]
    return g.add(*factors), v, factors


@pytest.mark.parametrize("schedule", WITH_EDGES, ids=lambda x: type(x).__name__)
@FEW
@given(SEEDS)
def test_discrete_messages_are_the_textbooks_with_zeros_and_evidence(schedule, seed):
    tree = DiscreteTree(seed, 6)
    run, post = finished(tree.graph, tree.data, schedule)
    for f, v, factor, variable in edges(tree):
        assert_allclose(run.message(factor, variable)["probs"], tree.to_variable(f, v), atol=1e-9)
        assert_allclose(run.message(variable, factor)["probs"], tree.to_factor(v, f), atol=1e-9)
    same_beliefs(post, fg.infer(tree.graph, tree.data, schedules.JunctionTree()))


@pytest.mark.parametrize("schedule", WITH_EDGES[:2], ids=lambda x: type(x).__name__)
@FEW
@given(SEEDS)
def test_gaussian_messages_are_the_textbooks(schedule, seed):
    tree = GaussianTree(seed)
    run, post = finished(tree.graph, tree.data, schedule)
    for f, v, factor, variable in edges(tree):
        there, back = run.message(factor, variable), run.message(variable, factor)
        pairs = [(there, tree.to_variable(f, v))]
        if v in tree.seen:
            assert_allclose(back["mean"], tree.seen[v])
            assert not back["cov"].any()
        else:
            pairs.append((back, tree.to_factor(v, f)))
        for found, (precision, shift) in pairs:
            assert_allclose(found["precision"], precision, atol=1e-8)
            assert_allclose(found["shift"], shift, atol=1e-8)
    same_beliefs(post, fg.infer(tree.graph, tree.data, schedules.JunctionTree()), 1e-8)


@FEW
@given(SEEDS)
def test_max_product_sends_the_textbooks_messages_and_finds_the_best_states(seed):
    tree = DiscreteTree(seed)
    run, best = finished(tree.graph, tree.data, SUM_PRODUCT, start=fg.start_most_probable)
    for f, v, factor, variable in edges(tree):
        assert_allclose(run.message(factor, variable)["probs"], tree.to_variable(f, v, np.max))
    assert best.exact
    assert_allclose(best.log_weight, fg.most_probable(tree.graph, tree.data).log_weight)


def test_there_is_one_step_for_each_directed_edge():
    g, (a, b, _), (_, ab, _) = row(3)
    run = fg.start(g, {"c": "yes"}, SUM_PRODUCT)
    with pytest.raises(fg.ScheduleError, match=r"No message has been sent on Table\(a, b\) -> a"):
        run.message(ab, a)
    steps = list(run)
    assert len({(step.sender, step.receiver) for step in steps}) == len(steps) == 10
    assert [step.pass_name for step in steps] == ["inward"] * 5 + ["outward"] * 5
    assert steps[2].title == "Table(a, b) -> b: sum-product (inward)"
    assert steps[2].links == ((g.factors[1], {}, "b", {}, True),)
    (table,) = (x for name, x in steps[2].inputs.items() if "table" in name)
    assert_allclose(table["weight"].transpose("a", "b"), g.factors[1].coefficients[0].values.array)
    assert list(steps[2].message["b"].values) == ["no", "yes"]
    xr.testing.assert_equal(run.message("Table(a, b)", "b"), run.message(g.factors[1], b))


def test_a_chain_is_written_out_with_its_gaps_and_its_ports_are_named_as_written():
    g, y = cart(), np.where(np.arange(6) == 2, np.nan, readings(6))
    (step, reading, _), x = g.factors, g["x"]
    run, post = finished(g, {"y": y}, SUM_PRODUCT)
    assert post.exact
    assert_allclose(post["x"].mean, smoother(y)[0], atol=1e-10)
    assert_allclose(run.message(x.prev, step, time=4)["cov"], smoother(y[:4])[1][-1])
    assert_allclose(run.message(step, x, time=4)["mean"], smoother([*y[:4], np.nan])[0][-1])
    assert_allclose(run.message(reading, "y", time=2)["mean"], post["y"].mean[2])
    xr.testing.assert_equal(
        run.message(step, x.at(time=3), time=4), run.message(step, x.prev, time=4)
    )
    with pytest.raises(fg.ScheduleError, match="give time="):
        run.message(step, x)
    with pytest.raises(fg.ScheduleError, match="No edge joins"):
        run.message(step, x, time=0)
    with pytest.raises(fg.ScheduleError, match="between a factor and a variable"):
        run.message(x, g["y"])
    with pytest.raises(fg.ScheduleError, match="SumProduct"):
        fg.start(g, {"y": y}).message(step, x, time=1)


@pytest.mark.parametrize("graph", [hmm, cart, lambda: cart(prior=False)])
def test_a_batch_with_gaps_of_its_own_agrees_with_the_chain(graph):
    y = xr.DataArray(readings(8).reshape(2, 4), dims=["run", "time"])
    y[1, 2] = np.nan
    run, post = finished(g := graph(), {"y": y}, SUM_PRODUCT)
    same_beliefs(post, fg.infer(g, {"y": y}), 1e-8)
    alone, ends = (
        finished(g, {"y": y[1].values}, SUM_PRODUCT)[0],
        (g.factors[1], g.factors[1].refs[-1]),
    )
    xr.testing.assert_allclose(run.message(*ends, time=1, run=1), alone.message(*ends, time=1))
    with pytest.raises(fg.ScheduleError, match="run="):
        run.message(*ends, time=1)


def test_compiled_sends_agree_with_numpy():
    tree = DiscreteTree(3, 3)
    both = (fg.infer(tree.graph, tree.data, SUM_PRODUCT, compiled=way) for way in (True, False))
    same_beliefs(*both)


def test_a_loop_is_refused_by_name_unless_evidence_cuts_it():
    g = row(3, closed=True)[0]
    with pytest.raises(fg.ScheduleError, match=r"loop through Table\(.*Loopy"):
        fg.infer(g, schedule=SUM_PRODUCT)
    same_beliefs(fg.infer(g, {"b": "no"}, SUM_PRODUCT), fg.infer(g, {"b": "no"}))


def test_mixtures_long_chains_and_impossible_evidence_are_refused():
    with pytest.raises(fg.ScheduleError, match="neither tables nor Gaussians"):
        fg.infer(switching(), {"y": readings(3)}, SUM_PRODUCT)
    with pytest.raises(fg.TooLargeError, match="ForwardBackward"):
        fg.infer(cart(), {"y": readings(20_000)}, SUM_PRODUCT)
    g = fg.Graph()
    a, b = g.discrete("a", 2), g.discrete("b", 2)
    g.add(Categorical(a, [1, 0]), Categorical(b, fg.select(np.eye(2), a)))
    with pytest.raises(fg.ImpossibleEvidenceError):
        fg.infer(g, {"b": 1}, SUM_PRODUCT)


def test_a_replaced_message_acts_as_another_factor_and_beliefs_grow_message_by_message():
    g, (a, _, _), _ = row(3)
    run = fg.start(g, schedule=SUM_PRODUCT)
    assert_allclose(run.belief(a).probs, [0.5, 0.5])
    assert run.step().title == "Table(a) -> a: sum-product (inward)"
    assert_allclose(run.belief(a).probs, [0.3, 0.7])
    assert run.replace(probs=[1.0, 0.0]).replaced
    assert_allclose(run.finish()["c"].probs, fg.infer(g, {"a": "no"})["c"].probs)


def test_expectation_propagation_sends_to_a_steps_joint_belief():
    g, y = switching(), readings(3) + 1e4
    g.factors[2] = Normal(g["x"].first, 1e4, cov=1.0).resolved()
    run, post = finished(g, {"y": y}, schedules.ExpectationPropagation(tol=1e-4))
    message = run.message(g.factors[4], g["x"], time=1)
    assert list(message["s"].values) == ["calm", "rough"]
    assert_allclose(message["mean"], y[1])
    run.back()
    shown = run.back().message
    assert_allclose(shown["mean"], 1e4, atol=3)
    assert post.converged


@pytest.mark.parametrize("order", ["flooding", "sequential", "residual"])
def test_loopy_shows_true_beliefs_and_the_true_largest_change(order):
    g = row(3, closed=True)[0]
    run = fg.start(g, schedule=schedules.Loopy(3, tol=0, order=order), compiled=False)
    steps, post = list(run), run.finish()
    last = [step for step in steps if step.edge == "beliefs"][-1].message
    for name, probs in zip(last["variable"].values, last["probs"], strict=True):
        assert_allclose(probs, post[name].probs)
    changes = [float(x.message["change"]) for x in steps if x.edge == "largest change"]
    assert changes[0] > changes[-1] == post.residual > 0
    sends = [step for step in steps if step.rule == "sum-product"]
    again = next(step for step in sends[1:] if step.links == sends[0].links)
    xr.testing.assert_equal(again.previous(), sends[0].message)


def test_members_go_by_their_labels_and_twin_factors_are_told_apart():
    g = fg.Graph()
    v = g.discrete("v", 2, over="town")
    g.add(Table([v.at([0, 0]), v.at([1, 1])], [[2, 1], [1, 2]]))
    seen = xr.DataArray([0.0, np.nan], {"town": ["Ely", "Rye"]})
    senders = [step.sender for step in fg.start(g, {"v": seen}, schedules.Loopy(1, tol=0))]
    assert "Table(v.at(Ely), v.at(Rye)) #2" in senders


def written(write):
    return schedules.Written(lambda kit: write(kit.send))


def test_a_written_order_needs_no_rule_and_knows_whether_it_is_complete():
    g, (a, b, c), (_, ab, bc) = row(3)
    whole = written(lambda send: [send(ab, b), send(bc, c), send(bc, b), send(ab, a)])
    run, post = finished(g, None, whole)
    assert post.exact
    same_beliefs(post, fg.infer(g))
    textbook = finished(g, None, SUM_PRODUCT)[0]
    xr.testing.assert_allclose(run.message(b, bc), textbook.message(b, bc))

    hasty = written(lambda send: [send(bc, c), send(ab, b), send(bc, b), send(ab, a)])
    assert not fg.infer(g, None, hasty).exact
    twice = fg.start(g, None, written(lambda send: [send(ab, b), send(ab, b)]))
    assert len({step.title for step in twice}) == 2
    inward = fg.infer(g, None, written(lambda send: [send(ab, b), send(bc, c)]))
    assert_allclose(inward["c"].probs, post["c"].probs)
    with pytest.raises(fg.ScheduleError, match=r"Table\(a, b\) -> a"):
        _ = inward.log_evidence


def test_a_factor_reads_the_message_to_it_that_was_sent_however_stale():
    g, (_, b, c), (_, ab, bc) = row(3)
    fresh = written(lambda send: [send(ab, b), send(b, bc), send(bc, c)])
    stale = written(lambda send: [send(b, bc), send(ab, b), send(bc, c)])
    assert_allclose(fg.infer(g, None, fresh)["c"].probs, fg.infer(g)["c"].probs)
    table = g.factors[2].coefficients[0].values.array.sum(0)
    assert_allclose(fg.infer(g, None, stale)["c"].probs, table / table.sum())


def test_a_written_order_runs_over_time_at_any_length_and_around_loops():
    g = cart()
    step, x = g.factors[0], g["x"]
    passes = written(lambda send: [send(step, x), send(step, x.prev)])
    for y in (readings(4), np.array([0.3, np.nan, 1.0]), readings(3)):
        post = fg.infer(g, {"y": y}, passes)
        assert_allclose(post["x"].mean, smoother(y)[0], atol=1e-10)
    assert post.exact
    with pytest.raises(fg.ScheduleError, match="online"):
        fg.stream(g, schedule=passes).update({"y": 0.0})

    ring, _, (_, *pairs) = row(3, closed=True)
    around = written(
        lambda send: [Repeat("turn", [send(f, v) for f in pairs for v in f.refs], stop=30)]
    )
    post = fg.infer(ring, None, around)
    assert not post.exact
    same_beliefs(post, fg.infer(ring, None, schedules.Loopy(tol=1e-12)))
