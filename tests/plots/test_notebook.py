"""What a notebook shows: the right numbers, in bounded previews, with every name as text."""

import html
import re

import matplotlib.pyplot as plt
import numpy as np
from numpy.testing import assert_allclose
from stepped import hmm, readings

import factorgraph as fg
from factorgraph.nodes import Categorical, Cost, Normal

MARKUP = '<b title="x">&'


def rows(thing):
    """Return the rows of a display's tables, having checked that no name became markup."""
    figures = plt.get_fignums()
    text = thing._repr_html_()
    assert MARKUP not in text and plt.get_fignums() == figures
    every = re.findall("<tr>(.*?)</tr>", text)
    return [list(map(html.unescape, re.findall("<t[dh]>(.*?)</t[dh]>", row))) for row in every]


def walk():
    g = fg.Graph()
    x, u = g.real(MARKUP, 1, over="time"), g.input("u", [MARKUP], over="time")
    return g.add(Normal(x, x.prev + u.prev, cov=1.0), Cost(x), Cost(u))


def test_a_graph_lists_its_variables_and_factors_under_a_picture():
    assert [MARKUP, "real", "1", "time"] in rows(walk())
    assert [f"QuadraticCost({MARKUP})"] in rows(walk())
    assert "<img" in walk()._repr_html_()
    assert rows(fg.Graph()) == []


def test_a_large_graph_and_its_posterior_say_what_they_leave_out():
    g = fg.Graph()
    g.add(*(Normal(g.real(f"x{k}"), float(k), cov=4.0) for k in range(80)))
    assert "<img" not in g._repr_html_() and "the first 40 of 80" in g._repr_html_()
    post = fg.infer(g, compiled=False)
    assert rows(post)[1:] == [[f"x{k}", "", "", f"{k} ± 2"] for k in range(40)]
    assert "the first 40 of 80" in post._repr_html_()


def test_a_posterior_and_a_streams_beliefs_give_the_latest_step():
    y, live = readings(5), fg.stream(hmm(), compiled=False)
    post, beliefs = fg.infer(hmm(), {"y": y}), [live.update({"y": each}) for each in y][-1]
    low, high = post["s"].probs.values[-1]
    for shown in (post, beliefs):
        assert {f"low: {low:.4g}", f"high: {high:.4g}"} <= set(
            re.findall(r"\w+: [\d.]+", rows(shown)[1][3])
        )
        assert f"Log evidence: {post.log_evidence:.7g}" in shown._repr_html_()


def test_a_flat_belief_is_called_flat():
    g = fg.Graph()
    x = g.real(MARKUP, 1, over="time")
    post = fg.infer(g.add(Normal(x, x.prev, cov=1.0)), sizes={"time": 2})
    assert rows(post)[1] == [MARKUP, "time 2", "time 1", "flat"]


def test_a_policy_gives_its_first_gain_and_an_action_only_from_a_start():
    policy = fg.plan(walk(), "u", 3)
    assert_allclose(float(rows(policy)[1][0]), -0.6)
    assert "First u" not in policy._repr_html_()
    assert "First u: -1.2" in fg.plan(walk(), "u", 3, {MARKUP: 2.0})._repr_html_()


def test_a_fit_gives_its_estimates_and_their_errors():
    g, y = fg.Graph(), readings(16)
    g.add(Normal(g.real("y", 1, over="time"), fg.Parameter(MARKUP, 0.0), cov=1.0))
    head, (name, estimate, error, *_) = rows(fg.fit(g, {"y": y}, compiled=False))
    assert (head[:3], name) == (["parameter", "estimate", "stderr"], MARKUP)
    assert_allclose([float(estimate), float(error)], [y.mean(), 0.25], 1e-3)


def test_a_step_gives_its_result_first_and_a_table_as_it_was_written():
    g = fg.Graph()
    s = g.discrete("s", [MARKUP, "b"], over="time")
    g.add(Categorical(s, fg.select([[0.98, 0.02], [0.3, 0.7]], s.prev)))
    step = fg.start(g, sizes={"time": 2}).until(edge="Categorical(s | s.prev)")
    assert rows(step)[:2] == [["s.prev", MARKUP, "b"], [MARKUP, "0.98", "0.02"]]
    assert np.isclose(step.message["probs"].max(), 0.49)
