"""The plants are small, and share their sizes of model where they can."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.signal

import factorgraph as fg
from factorgraph import models


def recorded(kink, seed):
    """A lag with feedthrough, which decays faster above zero if there is a kink."""
    rng, x = np.random.default_rng(seed), [0.0]
    u = rng.normal(size=120).repeat(3)
    for push in u[:-1]:
        x.append(0.9 * x[-1] - kink * max(x[-1], 0.0) + 0.3 * push)
    return 5 + np.array(x) + 0.5 * u + 0.02 * rng.normal(size=len(u)), 10 * u + 3


def free_run_error(model, kink):
    y, u = recorded(kink, seed=1)
    return np.sqrt(np.mean((model.simulate(u, y[:10])[:, 0] - y) ** 2))


@pytest.fixture(scope="module")
def linear():
    return models.learn_manifold([recorded(0.0, seed=0)], 1, modes=2)


def test_a_linear_plant_gets_one_mode_and_its_feedthrough(linear):
    assert linear.modes == 1
    assert linear.arrays["D"] == pytest.approx(0.05, rel=0.02)
    assert linear.error == linear.linear_error
    assert free_run_error(linear, 0.0) < 0.025
    y, u = recorded(0.0, seed=1)
    assert np.std((linear.predict(y[:40], u[:40])[:, 0] - y[:40])[5:]) < 0.03
    np.testing.assert_allclose(linear.simulate(np.full(200, 503.0))[-1], 5 + 50 * 3.5, rtol=0.02)


def test_a_kink_gets_two_modes_and_the_errors_are_reported(tmp_path):
    model = models.learn_manifold([recorded(0.4, seed=0)], 1, modes=2)
    assert model.modes == 2
    assert free_run_error(model, 0.4) < 0.035
    assert model.error < 0.05 < model.linear_error / 2
    fg.save(model, tmp_path / "model.nc")
    again = fg.load(tmp_path / "model.nc")
    assert repr(again) == repr(model)
    assert free_run_error(again, 0.4) == free_run_error(model, 0.4)


def test_a_free_run_is_the_median_of_the_models_that_a_short_record_leaves_open(tmp_path):
    # The lag is hidden behind a second one, so the linear model is split.
    y, u = recorded(0.4, seed=0)
    y = scipy.signal.lfilter([0.5], [1, -0.5], y - 0.05 * u - 4.85)
    model = models.learn_manifold([(y, u)], 2, modes=2)
    run = model.simulate(u, y[:10])
    assert np.std(run[:, 0] - y) < 0.03
    alone = [x.simulate(u, y[:10]) for x in (replace(model, others=()), *model.others)]
    assert abs(alone[0] - alone[1]).max() > 1e-4
    np.testing.assert_allclose(run, np.median(alone, 0))
    fg.save(model, tmp_path / "model.nc")
    np.testing.assert_allclose(fg.load(tmp_path / "model.nc").simulate(u, y[:10]), run, atol=1e-12)


def test_the_controller_counts_the_feedthrough(linear):
    pilot, x, u = models.PathIntegralController(linear, 8.5, 1.0, 1e-8, 3, u_max=50.0), 0.0, 3.0
    for _ in range(40):
        (u,) = pilot.act(5 + x + 0.05 * (u - 3))
        x = 0.9 * x + 0.03 * (u - 3)
    assert u == pytest.approx(13.0, abs=0.3)
