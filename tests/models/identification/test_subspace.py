import numpy as np
import pytest
import scipy.optimize
import scipy.signal

import factorgraph as fg
from factorgraph import models
from factorgraph.models.identification import prediction_error
from factorgraph.models.identification.episodes import Episodes
from factorgraph.models.identification.prediction_error import (
    Errors,
    Innovations,
    Stretches,
    held_out_loss,
    refined,
)

A, B = np.array([[0.8, 0.4], [-0.3, 0.7]]), np.array([[1.0, 0.0], [0.5, -1.0]])
C, D = np.array([[1.0, -1.0]]), np.array([[0.3, 0.0]])


def record(n, noise=0.0, seed=0, A=A):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=(n, 2))
    return scipy.signal.dlsim((A, B, C, D, 1), u)[1] + noise * rng.normal(size=(n, 1)), u


def impulse(A, B, C, D):
    return np.array([D, *(C @ np.linalg.matrix_power(A, k) @ B for k in range(12))])


def assert_identified(model, atol, A=A, unit=1.0):
    found = impulse(model.A, model.B, model.C, model.D) / unit
    np.testing.assert_allclose(found, impulse(A, B, C, D), atol=atol)


def test_recovers_a_plant_without_noise_in_any_units_and_at_any_operating_point():
    y, u = record(300)
    model = models.subspace_id(1e6 * (y + 50), 1e-3 * (u - 7), state_dim=2, window=4)
    assert_identified(model, 1e-6, unit=1e9)
    y, u = record(30, seed=1)
    run = model.simulate(1e-3 * (u - 7), 1e6 * (y[:5] + 50))
    np.testing.assert_allclose(run / 1e6 - 50, y, atol=1e-4)


def test_suggests_the_order_and_predicts_down_to_the_noise():
    model = models.subspace_id(*record(3000, 0.2))
    assert model.state_dim == model.suggested_order == 2
    assert_identified(model, 0.03)
    y, u = record(200, 0.2, seed=1)
    predicted = model.predict(y, u)
    assert np.std((predicted - y)[5:]) == pytest.approx(0.2, rel=0.15)
    np.testing.assert_allclose(model.predict(y, u[:-1])[:-1], predicted[:-1], atol=1e-9)
    y[100:] += 9
    np.testing.assert_allclose(model.predict(y, u)[:101], predicted[:101], atol=1e-9)


def test_no_window_crosses_an_episode_or_a_gap():
    pairs = [record(40 + seed, seed=seed) for seed in range(5)]
    pairs[0][0][20] = np.nan
    assert_identified(models.subspace_id(pairs, state_dim=2, window=3), 1e-6)
    assert_identified(models.subspace_id(*map(list, zip(*pairs, strict=True)), 2, 3), 1e-6)


def test_episodes_may_be_stacked_or_paired_in_lists():
    y, u = map(np.stack, zip(*(record(40, seed=seed) for seed in range(5)), strict=True))
    assert_identified(models.subspace_id(y, u, 2, 3, weights=np.ones((5, 40))), 1e-6)
    pairs = tuple(map(list, zip(y, u, strict=True)))
    assert_identified(models.subspace_id(pairs, state_dim=2, window=3), 1e-6)


def test_weights_pick_out_one_regime():
    y, u = map(np.vstack, zip(record(200), record(200, seed=1, A=A / 2), strict=True))
    model = models.subspace_id(y, u, 2, 3, weights=np.arange(400) > 205)
    assert_identified(model, 1e-6, A=A / 2)


def test_a_series_without_inputs():
    y = scipy.signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=5000))
    model = models.subspace_id(y, state_dim=1)
    assert (model.A.item(), model.R.item()) == pytest.approx((0.8, 1.0), abs=0.04)
    assert model.simulate(4, [5.0])[1:, 0] == pytest.approx([4.0, 3.2, 2.56], rel=0.15)


@pytest.mark.parametrize(
    ("name", "m", "sippy"), [("daisy_dryer.dat", 1, 0.1212), ("daisy_CD_player_arm.dat", 2, 0.1208)]
)
def test_runs_free_on_real_plants_as_well_as_n4sid(public_data, name, m, sippy):
    table = np.loadtxt(public_data / "plants" / name)
    half = len(table) // 2
    u, y = np.split(table - table[:half].mean(0), [m], 1)
    model = models.subspace_id(y[:half], u[:half], state_dim=4, window=10)
    run = scipy.signal.dlsim((model.A, model.B, model.C, model.D, 1), u[half:])[1]
    assert np.sqrt(np.mean((run - y[half:])[50:] ** 2)) < 1.02 * sippy


Y, U = record(300, 0.1)


@pytest.mark.parametrize(
    ("y", "u", "options", "words"),
    [
        (Y[:30], U[:30], {}, "too little data"),
        (Y, np.ones(300), {}, "do not excite"),
        (Y, np.sin(np.arange(300)), {}, "do not excite"),
        (Y, U[:, [0, 0]], {}, "do not excite"),
        (Y, -0.5 * Y, {}, "function of y"),
        (Y, U[:100], {}, "300 rows of outputs but 100 of inputs"),
        (np.tile(U, (9, 1)).T, np.tile(U, (9, 1)).T, {}, "2 samples of 2700 channels"),
        ([(Y, U)], 2, {}, "state_dim="),
        (Y, U, {"window": 1}, "cannot reveal"),
        (Y, U, {"weights": -np.ones(300)}, "zero or more"),
    ],
)
def test_bad_recordings_are_refused_with_the_cause(y, u, options, words):
    with pytest.raises(fg.FactorGraphError, match=words):
        models.subspace_id(y, u, state_dim=2, **options)


def test_the_default_is_exact_without_noise():
    model = models.subspace_id(*record(400))
    assert model.state_dim == 2
    assert_identified(model, 1e-5)


def closed_loop(A, gain, steps, seed):
    """Return a log of a plant with two sensors, whose input answers them at once."""
    rng, x, rows = np.random.default_rng(seed), np.zeros(2), []
    for _ in range(steps):
        y = x + rng.normal(0, 0.3, 2)
        u = -y @ gain + rng.normal(0, 0.5)
        x = A @ x + B[:, 0] * u + rng.normal(0, 0.2, 2)
        rows.append([*y, u])
    return np.split(np.array(rows), [2], axis=1)


@pytest.mark.parametrize("poles", [(0.9, 0.5), (1.2, 0.5)])
def test_feedback_does_not_bias_the_default_or_hide_an_unstable_pole(poles):
    plant = np.diag(poles)
    model = models.subspace_id(*closed_loop(plant, [0.8, 0.0], 4000, seed=3), state_dim=2)
    expected = impulse(plant, B[:, :1], np.eye(2), np.zeros((2, 1)))[:4]
    np.testing.assert_allclose(impulse(model.A, model.B, model.C, model.D)[:4], expected, atol=0.06)


def test_an_unstable_plant_is_found_from_short_open_loop_episodes():
    pairs = [record(25, 0.01, seed, A=1.3 * A) for seed in range(20)]
    assert_identified(models.subspace_id(pairs, state_dim=2), 0.05, A=1.3 * A)


def test_episodes_too_short_for_a_free_run_are_judged_one_step_ahead():
    model = Innovations(A, np.c_[B, [0, 0]], np.zeros((2, 1)), C, np.c_[D, 0])
    data = Stretches.of(Episodes.read([record(1, 0.1, seed) for seed in range(9)]))
    assert held_out_loss(model, data, False) == held_out_loss(model, data, True)


def test_refinement_reaches_the_optimum_that_scipy_finds(monkeypatch):
    monkeypatch.setattr(prediction_error, "SETTLED", 1e-12)
    monkeypatch.setattr(prediction_error, "MOST_STEPS", 100)
    y, u = record(150, 0.3)
    data = Stretches.of(Episodes.read([(y, u)]))

    def misses(numbers):
        a, b, c, start = numbers[0], numbers[1:4], numbers[4:6], numbers[6]
        x, found = start, []
        for reading, push in zip(y[:, 0], u, strict=True):
            found.append(reading - x - c[1])
            x = a * x + b @ [*push, 1] + c[0] * found[-1]
        return found

    best = scipy.optimize.least_squares(misses, [0.5, 0, 0, 0, 0.1, 0, 0])
    start = Innovations(*map(np.array, ([[0.5]], [[0.1, 0, 0]], [[0.1]], [[1.0]], [[0.0] * 3])))
    found = Errors(refined(start, data, feedback=True), data, free=False).errors
    assert (found**2).sum() == pytest.approx(2 * best.cost, rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"window": 10}])
def test_a_stable_arm_gets_a_stable_model(public_data, options):
    u, y = np.loadtxt(public_data / "plants" / "daisy_robot_arm.dat").T
    model = models.subspace_id(y[:512], u[:512], **options)
    error = (model.simulate(u[512:], y[512:532])[:, 0] - y[512:])[20:]
    assert abs(np.linalg.eigvals(model.A)).max() < 1
    assert np.sqrt(np.mean(error**2)) < 0.05 * y.std()
