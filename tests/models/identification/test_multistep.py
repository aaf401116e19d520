import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from factorgraph.models.identification import causality
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.multistep import (
    LocalModels,
    Objective,
    Penalties,
    RunErrors,
    Runs,
)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2))
def test_runs_follow_their_equation_and_the_normal_equations_hold_the_slope_of_the_loss(
    seed, modes, n, m
):
    rng = np.random.default_rng(seed)
    y, u = rng.normal(size=(30, 2)), rng.normal(size=(30, m))
    y[rng.random(y.shape) < 0.2] = np.nan
    runs = Runs.of(Episodes(y, u, np.array([12, 30])), rng.normal(size=(30, n)), 5, 60)
    shapes = (modes, n, n + m + 1), (modes, n + 1), (2, n + m + 1)
    model = LocalModels(*(0.5 * rng.normal(size=shape) for shape in shapes))
    objective = Objective(model, runs, np.outer([-1.5, 1.5], np.ones(n)), Penalties(0.3, 3.0, 1.0))
    x, v = runs.start[0], runs.v[:, 0]
    for t, found in enumerate(model.run(runs.start, runs.v, *objective.limits)[:, 0]):
        np.testing.assert_allclose(found, [*x, *v[t]], atol=1e-12)
        odds = np.exp(model.gate @ [*x, 1])
        x = np.clip(odds / odds.sum() @ (model.lines @ found), -1.5, 1.5)
    step = 1e-6 * rng.normal(size=len(model.entries))
    up, down = (RunErrors(model.moved(x), objective).loss for x in (step, -step))
    slope = RunErrors(model, objective).equations()[1]
    assert down - up == pytest.approx(4 * slope @ step, rel=1e-3)


def test_no_run_crosses_the_end_of_an_episode_or_a_missing_input():
    y, u = np.arange(8.0)[:, None], np.ones((8, 1))
    u[5] = np.nan
    runs = Runs.of(Episodes(y, u, np.array([3, 8])), y, 3, 100)
    seen = [x[~np.isnan(x)].tolist() for x in runs.y[..., 0].T]
    assert seen == [[1, 2], [2], [], [4, 5], [5], [], [7], []]


@pytest.mark.parametrize("D", [0.0, 0.3])
def test_feedthrough_is_found_only_where_there_is_some(D):
    rng = np.random.default_rng(0)
    u = np.convolve(rng.normal(size=500), [1.0, 0.8], "same")
    y = np.convolve(u, [D, 1.0, 0.5])[:500] + 0.1 * rng.normal(size=500)
    found = causality.feedthrough(Episodes.read([(y, u)]), 2)
    assert found == pytest.approx(D, abs=0.02) if D else found is None
