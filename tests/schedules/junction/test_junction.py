"""Junction trees against dense conditioning and enumeration."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import Solution, random_data, random_model
from solved import KINDS, close, solved

import factorgraph as fg
from factorgraph.schedules import JunctionTree
from factorgraph.schedules.junction import plan
from factorgraph.schedules.junction.gaussian import cliques

TREE = JunctionTree()
seeds = st.integers(0, 2**32 - 1)
EXAMPLES = 2


@pytest.fixture(scope="module", autouse=True)
def small_cliques():
    """Merge less, so that these small graphs still form trees of several cliques."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cliques, "CALL", 1000)
        yield


def check(post, truth, member=()):
    close(np.asarray(post.log_evidence)[member], truth.log_evidence)
    for t in range(truth.length):
        for name in truth.model.discretes:
            close(np.asarray(post[name])[member][t], truth.probs((name, t)))
        for name in truth.model.reals:
            mean, cov = truth.moments((name, t))
            close(np.asarray(post[name])[member][t], mean)
            close(post[name].cov.values[member][t], cov)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=EXAMPLES)
@given(seeds)
def test_both_executors_and_the_stepper_match_the_oracle(kind, seed):
    model, data, _, truth = solved(seed, kind)
    g = model.template()
    check(fg.infer(g, data, TREE, compiled=False), truth)
    check(fg.infer(g, data, TREE, compiled=True), truth)
    check(fg.start(g, data, TREE).finish(), truth)


@pytest.mark.parametrize("kind", ["discrete", "singular", "switching", "two modes"])
@settings(max_examples=EXAMPLES)
@given(seeds)
def test_joint_beliefs_match_the_oracle(kind, seed):
    model, data, length, truth = solved(seed, kind)
    g = model.template()
    post, x = fg.infer(g, data, TREE), g["x" if "x" in g else "y"]
    far = post.joint(x.first, g["y"])
    for t in range(length):
        mean, cov = truth.moments((x.name, 0), ("y", t))
        close(far.mean[t], mean)
        close(far.cov[t], cov)
    if model.discretes:
        s, o = g["s"], g["o"]
        triple, modal = post.joint(o, s.first, s), post.given(s.prev)[x]
        for t in range(1, length):
            close(triple.probs[t], truth.probs(("o", t), ("s", 0), ("s", t)))
            close(modal.probs[t - 1], truth.probs(("s", t - 1)))
            if truth.probs(("s", t - 1))[1] > 1e-6:
                mean, cov = truth.moments((x.name, t), given=(("s", t - 1), 1))
                close(modal.mean[t - 1, 1], mean)
                close(modal.cov[t - 1, 1], cov)
        close(triple.probs[0], truth.probs(("o", 0), ("s", 0), ("s", 0)))


@pytest.mark.parametrize("kind", ["discrete", "switching", "two modes"])
@settings(max_examples=EXAMPLES)
@given(seeds, st.booleans())
def test_the_most_probable_states_are_the_heaviest_path(kind, seed, compiled):
    model, data, length, truth = solved(seed, kind)
    best = fg.most_probable(model.template(), data, TREE, compiled=compiled)
    path = {(n, t): int(best[n][t]) for t in range(length) for n in model.discretes}
    close(best.log_weight, truth.log_weights.max())
    close(truth.log_weights[truth.paths.index(path)], truth.log_weights.max())


@pytest.mark.parametrize("kind", ["discrete", "flat and singular", "switching"])
@settings(max_examples=2)
@given(seeds)
def test_samples_follow_the_joint_posterior(kind, seed):
    model, data, length, truth = solved(seed, kind)
    n, last = 20_000, length - 1
    draws = fg.infer(model.template(), data, TREE).sample(n, seed=0)
    if model.discretes:
        expected = truth.probs(("s", 0), ("s", last))
        counts = np.zeros_like(expected)
        np.add.at(counts, tuple(draws["s"].values[:, [0, last]].T), 1 / n)
        assert_allclose(counts, expected, atol=0.015)
    if "x" in model.reals:
        mean, cov = truth.moments(("x", 0), ("x", last))
        ends = draws["x"].values[:, [0, last]].reshape(n, -1)
        assert_allclose(ends.mean(0), mean, atol=0.04 * cov.max() ** 0.5 + 1e-7)
        assert_allclose(np.cov(ends.T), cov, atol=0.08 * cov.max() + 1e-7)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("kind", ["discrete", "gaussian", "switching"])
def test_each_member_of_a_batch_gets_its_own_answer(kind, gaps, monkeypatch):
    rng = np.random.default_rng(1)
    model = random_model(rng, **KINDS[kind])
    cases = [random_data(rng, model, 3, gaps) for _ in range(3)]
    data = {
        name: xr.DataArray(
            [case[name] for case in cases], dims=("run", "time", name)[: each.ndim + 1]
        )
        for name, each in cases[0].items()
    }
    g = model.template()
    posts = [fg.infer(g, data, TREE, compiled=gaps), fg.start(g, data, TREE).finish()]
    monkeypatch.setattr(plan, "PART_BYTES", 1)
    posts.append(fg.infer(g, data, TREE))
    best, pair = fg.most_probable(g, data, TREE), posts[0].joint(g["y"], g["y"].prev)
    for i, case in enumerate(cases):
        truth = Solution(model, case, 3)
        close(best.log_weight[i], truth.log_weights.max())
        close(pair.cov[i, 0], truth.moments(("y", 1), ("y", 0))[1])
        for post in posts:
            check(post, truth, i)
