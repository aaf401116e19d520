"""Most cases share one size of model, so that it compiles once. benchmarks/manifold.py has more."""

import copy

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import factorgraph as fg
from factorgraph import models
from factorgraph.models.demos import manifold as demo
from factorgraph.models.identification import gaps, states
from factorgraph.models.identification.atlas import Atlas
from factorgraph.models.identification.episodes import Episodes, standardised
from factorgraph.models.identification.projection import Projection
from factorgraph.models.plants import ChaoticMap, Pendulum
from factorgraph.models.plants.chaotic import SENSORS

PLANT = ChaoticMap(seed=7)
RECORD, FRESH = PLANT.record(), max(PLANT.record(), key=lambda episode: len(episode[0]))
EPISODES = [(y, u) for y, u, _ in RECORD]
STATES = np.vstack([x for *_, x in RECORD])


@pytest.fixture(scope="module")
def model():
    return models.learn_manifold(EPISODES, state_dim=2, seed=0)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def unexplained(x, by):
    known = ~np.isnan(by).any(1)
    on = np.c_[by[known], np.ones(known.sum())]
    return ((x[known] - on @ np.linalg.lstsq(on, x[known])[0]).var(0) / x.var(0)).max()


def test_predicts_from_the_past_alone(model):
    y, u, _ = FRESH
    predicted = model.predict(y, u)
    assert rms((predicted - y)[1:]) < 0.2
    later = (np.arange(len(y)) >= 10)[:, None]
    np.testing.assert_allclose(model.predict(y + later, u + later)[:11], predicted[:11], atol=1e-9)


def test_a_free_run_begins_with_its_start_and_follows_the_inputs(model):
    y, u, _ = FRESH
    run = model.simulate(u, y[:10])
    assert run.shape == y.shape
    np.testing.assert_array_equal(run[:10], y[:10])
    np.testing.assert_allclose(run[10], model.predict(y, u)[10], atol=0.06)
    assert abs(run).max() < 3
    assert abs(model.simulate(u + 0.5, y[:10])[10] - run[10]).max() > 0.1


def test_the_graph_is_in_the_units_of_the_data(model):
    y, u, x = FRESH
    filtered = fg.infer(model.graph, {"y": y, "u": u}, model.filtering)["x"]
    assert unexplained(x, np.asarray(filtered)) < 0.05


def test_the_modes_agree_with_each_other_and_with_the_map(model):
    x = np.vstack([model.states(y, u)[:-1] for y, u in EPISODES])
    A, b, C, d, gate, bias = (model.arrays[k] for k in ("A", "b", "C", "d", "gate", "gate_bias"))
    chances = scipy.special.softmax(x @ gate.T + bias, 1)
    moves = (np.matvec(A, x[:, None]) + b) @ C.T + d
    mean = np.vecmat(chances, moves)
    true = np.linalg.lstsq(SENSORS, (x @ C.T + d).T)[0]
    assert rms(mean - (SENSORS @ ChaoticMap.dynamics(true, [0.0])).T) < 0.08
    assert np.sqrt(np.vecmat(chances, (moves - mean[:, None]) ** 2).mean()) < 0.04


def test_a_plan_pays_for_the_filters_error_as_each_mode_magnifies_it(model):
    A, C, Q, R = (model.arrays[name] for name in "ACQR")
    priors = [scipy.linalg.solve_discrete_are(each.T, C.T, Q, np.diag(R)) for each in A]
    expected = [20 * np.trace(C @ (prior - Q) @ C.T) for prior in priors]
    table = models.PathIntegralController(model, output_cost=40.0).graph.factors[-1].ports["table"]
    np.testing.assert_allclose(table.values.array, expected, rtol=0.02, atol=1e-9)


def test_results_do_not_depend_on_units(model):
    scale, (y, u, _) = np.array([1e-6, 1.0, 1e5]), FRESH
    other = models.learn_manifold([(y * scale + 3, 100 * u - 5) for y, u in EPISODES], 2, seed=0)
    found = (other.predict(y * scale + 3, 100 * u - 5) - 3) / scale
    np.testing.assert_allclose(found, model.predict(y, u), atol=1e-3)


def test_the_papers_route_reaches_a_model_as_good():
    y, u, _ = FRESH
    paper = models.learn_manifold(EPISODES, 2, route="per-component")
    assert rms((paper.predict(y, u) - y)[1:]) < 0.2


def test_markov_switching_starts_from_the_observed_transitions():
    markov = models.learn_manifold(EPISODES, 2, switching="markov", iterations=0)
    np.testing.assert_allclose(markov.arrays["P"].sum(1), 1)
    assert not markov.arrays["P"][:, ~markov.live].any()
    assert "Categorical(s | s.prev)" in repr(markov.graph)


def test_stabilises_the_map(model):
    path = ChaoticMap(seed=1).trial(models.PathIntegralController(model, goal=np.zeros(3)))
    assert len(path) == 401
    assert rms(path[121:]) * 2**0.5 < 0.45 < rms(path[:100])


def test_the_papers_messages_are_iterated_only_where_one_pass_will_not_do(model):
    def planner(**options):
        return type(models.PathIntegralController(model, **options).schedule).__name__

    assert planner() == planner(u_max=np.inf) == "PathIntegral"
    assert {planner(u_max=1.0), planner(horizon=20), planner(input_cost=0.0)} == {"Iterated"}


def test_the_held_out_errors_are_reported(model):
    assert 0.1 < model.error < 0.75 * model.linear_error
    assert f"{model.linear_error:.3g}" in repr(model)


def test_the_goal_takes_effect(model):
    plant, goal = ChaoticMap(process_sd=0.01, sensor_sd=0.01), ChaoticMap.FIXED_POINTS[1]
    path = plant.trial(models.PathIntegralController(model, plant.output(goal)), 0, 60)
    np.testing.assert_allclose(path[20:].mean(0), goal, atol=0.15)


def test_applied_takes_effect_and_a_refused_reading_does_not(model):
    def second_input(applied, interrupt=False):
        pilot = models.PathIntegralController(model)
        first = pilot.act([0.1, 0.2, 0.0], applied=[9.0])
        if interrupt:
            with pytest.raises(fg.DataError):
                pilot.act([1.0, 2.0])
        return pilot.act([np.nan] * 3, applied(first))

    plain = second_input(lambda u: None)
    assert plain.shape == (1,)
    assert second_input(lambda u: u, interrupt=True) == plain
    assert second_input(lambda u: u + 0.3) < plain - 0.2


def test_the_input_stays_within_its_limit(model):
    pilot = models.PathIntegralController(model, u_max=0.1)
    assert pilot.act(PLANT.output(np.array([0.6, 0.3]))) == pytest.approx([-0.1])
    pump = models.PathIntegralController(model, u_max=0.02, u_min=0.0)
    assert pump.act(PLANT.output(np.array([0.6, 0.3]))) == 0.0


def test_a_goal_of_nan_is_left_free_and_a_copy_goes_on_alone(model):
    free = models.PathIntegralController(model, [0.0, np.nan, 0.1], u_max=np.inf)
    unweighted = models.PathIntegralController(model, [0.0, 7.0, 0.1], [40.0, 0.0, 40.0])
    copy.copy(free).act([1.0, 1.0, 1.0])
    assert free.act([0.1, 0.2, 0.0]) == pytest.approx(unweighted.act([0.1, 0.2, 0.0]))


def test_the_demo_draws_both_figures(tmp_path, capsys):
    demo.run(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "manifold-tracking.png",
        "manifold-control.png",
    }
    assert "under control" in capsys.readouterr().out


def test_states_are_read_from_the_past_where_outputs_are_fewer():
    recorded = Pendulum(seed=0).record(4, 300)
    pairs = [(x[:, 0], u) for _, u, x in recorded]
    found, window = states.reference(standardised(Episodes.read(pairs))[0], 2)
    assert window > 1
    assert unexplained(np.vstack([x for *_, x in recorded])[:, 1:], found) < 0.1


def test_stand_ins_for_gaps_have_the_conditional_distribution():
    rng, cov = np.random.default_rng(0), np.array([[1, 0.9, 0.5], [0.9, 1, 0.4], [0.5, 0.4, 1]])
    y = rng.multivariate_normal(np.zeros(3), cov, 3000)
    y[::3, 0], y[1::3, 2], y[1, 0] = np.nan, np.nan, np.nan
    whole, slope = gaps.filled(y, 2, 5, rng), np.linalg.solve(cov[1:, 1:], cov[0, 1:])
    np.testing.assert_array_equal(whole[~np.isnan(y)], y[~np.isnan(y)])
    assert np.isnan(whole).any(1).nonzero()[0].tolist() == [1]
    misses = whole[::3, 0] - y[::3, 1:] @ slope
    assert rms(misses) == pytest.approx(np.sqrt(1 - slope @ cov[0, 1:]), rel=0.08)


def test_learns_from_many_outputs_of_which_no_row_is_whole():
    rng = np.random.default_rng(0)
    W = rng.normal(size=(2, 40))

    def seen(x):
        y = x @ W + 0.1 * rng.normal(size=(len(x), 40))
        return np.where(rng.random(y.shape) < 0.25, np.nan, y)

    model = models.learn_manifold([(seen(x), u) for _, u, x in RECORD], 2, iterations=0)
    assert model.arrays["C"].shape == (2, 2)
    assert isinstance(models.PathIntegralController(model).schedule, fg.schedules.PathIntegral)
    reader = model.projection
    assert rms(reader.outputs(reader.readings(seen(STATES))) - STATES @ W) < 0.04


@pytest.mark.parametrize("folds", [False, True])
def test_many_outputs_get_an_atlas_only_if_they_fold(folds):
    rng = np.random.default_rng(0)
    clean = STATES @ rng.normal(size=(2, 100)) + rng.uniform(0, 7, 100)
    clean = np.sin(clean) if folds else clean
    y = clean + 0.1 * rng.normal(size=clean.shape)
    centre, scale = y.mean(0), y.std(0)
    atlas = Atlas.of((y - centre) / scale, 2, None, rng)
    assert (atlas is not None) == folds
    reader = (atlas or Projection.of((y - centre) / scale, 2, 6)).rescaled(centre, scale)
    y[::3, :20] = np.nan
    assert unexplained(STATES, reader.readings(y)) < 0.03
    assert rms(reader.outputs(reader.readings(y)) - clean) < 0.06
    goal = np.where(np.arange(100) < 3, clean[1], np.nan)
    slope, intercept = reader.tangent(goal)
    assert np.linalg.lstsq(slope[:3], (goal - intercept)[:3])[1] < 0.05


@pytest.mark.parametrize(
    ("episodes", "options", "words"),
    [
        ([(y[:4], u[:4]) for y, u in EPISODES[:3]], {}, "too little data"),
        (EPISODES, {"modes": 200}, "too little data"),
        ([(y, 0 * u) for y, u in EPISODES], {}, "do not excite"),
        ([(y, -y[:, :1]) for y, _ in EPISODES], {}, "do not excite"),
        ([EPISODES[0], (EPISODES[1][0][:, :2], EPISODES[1][1])], {}, "y of episode 1"),
        (EPISODES[0][0], {}, "list of pairs"),
        (EPISODES, {"route": "paper"}, "per-component"),
        ([(y[:, :2], u) for y, u in EPISODES], {"charts": 4}, "no surface"),
    ],
)
def test_bad_recordings_are_refused_with_the_cause(episodes, options, words):
    with pytest.raises(fg.FactorGraphError, match=words):
        models.learn_manifold(episodes, 2, **options)


@pytest.mark.parametrize(
    "options", [{"goal": [0, 0]}, {"output_cost": -1}, {"horizon": 0}, {"u_max": 0}, {"seed": "a"}]
)
def test_bad_settings_of_the_controller_are_refused(model, options):
    with pytest.raises(fg.FactorGraphError, match=next(iter(options))):
        models.PathIntegralController(model, **options)
