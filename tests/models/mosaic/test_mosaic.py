import copy
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import factorgraph as fg
from factorgraph import models, nodes, schedules
from factorgraph.models.demos import mosaic as demo
from factorgraph.models.mosaic import Beam, Trial, track
from factorgraph.models.plants.switching import FIRST_ORDER, MASSES, TWO_AXES, SwitchingPlant


def pair(regimes=MASSES, seed=1, plant=None, **options):
    plant = SwitchingPlant(regimes, seed=seed, **plant or {})
    return models.Mosaic(
        plant.target, plant.dt, plant.u_max, 7, order=plant.order, **options
    ), plant


def inputs(mosaic, plant, steps):
    found = []
    for _ in range(steps):
        found.append(mosaic.act(plant.measure()))
        plant.step(found[-1])
    return np.array(found)


@pytest.mark.parametrize(
    ("regimes", "changes"),
    [(MASSES, {}), (MASSES, {"load": 10.0}), (TWO_AXES, {}), (FIRST_ORDER, {})],
)
def test_the_default_finds_three_regimes_and_tracks(regimes, changes):
    trial = track(*pair(regimes, plant=changes))
    assert trial.used == 3 and trial.accuracy > 0.97 and trial.rmse < 0.002


@pytest.mark.parametrize(
    ("changes", "error"),
    [({"sensor_noise": 10.0}, 0.002), ({"outliers": 0.01}, 0.0012), ({"velocities": False}, 0.002)],
)
def test_rough_sensors_need_no_retuning(changes, error):
    trial = track(*pair(plant=changes))
    assert trial.used == 3 and trial.accuracy > 0.93 and trial.rmse < error


def test_the_sensors_noise_is_learned_and_a_wild_reading_is_passed_over():
    mosaic, plant = pair(plant={"sensor_noise": 10.0})
    inputs(mosaic, plant, 190)
    beliefs = mosaic.stream.beliefs
    learned = [beliefs[f"{x}_noise"].noise_cov[0].item() ** 0.5 for x in ("position", "velocity")]
    assert learned == pytest.approx([1e-3, 2e-2], rel=0.2)
    mosaic.act(plant.measure() + np.array([0.0, 5.0]))
    beliefs = mosaic.stream.beliefs
    assert beliefs["wild"].probs.sel(wild="none") < 0.01
    assert beliefs["velocity"].mean.item() == pytest.approx(plant.state[1], abs=0.05)


def test_a_real_jump_of_position_is_not_wild_for_ever():
    mosaic, plant = pair()
    inputs(mosaic, plant, 100)
    plant.state[0] += 0.3
    inputs(mosaic, plant, 90)
    assert plant.state[0] == pytest.approx(plant.target[plant.time, 0], abs=0.001)


def test_the_papers_system_holds_its_input_through_a_gap():
    mosaic, plant = pair(system="bayes")
    assert mosaic.act(None) == 0
    last = inputs(mosaic, plant, 5)[-1]
    assert mosaic.act([0.1, np.nan]) == last and mosaic.act(plant.measure()) != last


@pytest.mark.parametrize("system", ["bayes", "map"])
def test_the_papers_system_mostly_finds_three_regimes(system):
    trials = [track(*pair(seed=seed, system=system)) for seed in range(3)]
    assert np.median([trial.used for trial in trials]) == 3
    assert np.median([trial.rmse for trial in trials]) < 0.004


class Measured(Beam):
    """The same modules and control, on a state that is taken as measured."""

    def graph(self, task, rng):
        g = fg.Graph()
        t = task.terms(g, [task.reading(g)], centred=True)
        module, predictor = g.discrete("module", 6, "time"), g.random("predictor", "modules")
        chosen = fg.select(predictor, module)
        return g.add(
            nodes.MatrixNormalWishart(predictor, 0.0, 0.001, 2.0, 0.02),
            nodes.Categorical(module.first, np.full(6, 1 / 6)),
            nodes.Sticky(module, 0.005),
            nodes.Regression(t.change, chosen, on=[*t.before, 1.0, t.last_input]),
            nodes.Aim(t.u, chosen, [*t.now, 1.0], t.wanted, 0.5 * t.dither, 20.0, 200.0),
        )

    def schedule(self, task):
        return schedules.Hypotheses(np.exp(-0.001), weighted=True)


def test_on_a_measured_state_the_method_follows_its_equations():
    """A plain transcription of the method, with lists of hypotheses and scalar statistics."""
    mosaic, plant = pair(plant={"dwell": 0.15}, system=Measured())
    target, rng = plant.target, np.random.default_rng(7)
    centre = np.array([target[:, 0].mean(), 0])
    unit, sy = (
        np.sqrt(((target - centre) ** 2).mean(0)),
        np.sqrt((np.diff(target[:, 1]) ** 2).mean()),
    )

    def posterior(count, gram):
        P = np.linalg.inv(0.001 * np.eye(4) + gram[:4, :4])
        m = P @ gram[:4, 4]
        return P, m, 2 + count, (0.02 + gram[4, 4] - m @ gram[:4, 4]) / (2 + count)

    empty = (0.0, np.zeros((5, 5)))
    beam, last = [(0.0, 0, 0, [empty])], None
    for t in range(40):
        state = plant.measure()
        x = np.r_[(state - centre) / unit, 1]
        if last is not None:
            z, y, children = last[0], (state[1] - last[1]) / sy, {}
            for weight, c, age, known in beam:
                for k in range(min(len(known) + 1, 6) if t > 1 else 1):
                    modules = [*known, empty][: max(k + 1, len(known))]
                    P, m, dof, s2 = posterior(*modules[k])
                    move = 0.995 if k == c else 0.005 / (len(known) - (len(known) == 6))
                    score = (
                        weight
                        + np.log(move)
                        + stats.t.logpdf(y, dof, m @ z, np.sqrt(s2 * (1 + z @ P @ z)))
                    )
                    f, v, older = np.exp(-0.001), np.r_[z, y], age + 1 if k == c else 1
                    modules[k] = (f * modules[k][0] + 1, f * modules[k][1] + np.outer(v, v))
                    key = (k, len(modules), min(older, 16).bit_length())
                    if key not in children or score > children[key][0]:
                        children[key] = (score, k, older, modules)
            beam = sorted(children.values(), key=lambda each: -each[0])[:8]
        shares = np.exp([each[0] - beam[0][0] for each in beam])
        shares, error = shares / shares.sum(), target[t] - state
        d = (target[t + 1, 1] - target[t, 1] + 0.4 * error[1] + 4 * error[0]) / sy
        terms = [
            (m[3] * (d - m[:3] @ x) - s2 * P[3, :3] @ x, m[3] ** 2, s2 * P[3, 3])
            for P, m, _, s2 in (posterior(*known[c]) for _, c, _, known in beam)
        ]
        pull, gain, doubt = shares @ terms
        expected = np.clip(20 * (pull + 0.5 * doubt * rng.normal()) / (gain + doubt), -200, 200)
        u = mosaic.act(state)
        assert u == pytest.approx([expected], rel=1e-5, abs=1e-5)
        weights = np.bincount([each[1] for each in beam], shares, 6)
        np.testing.assert_allclose(mosaic.responsibility, weights, atol=1e-5)
        plant.step(u)
        last = np.r_[x, u / 20], state[1]
    assert len(beam[0][3]) > 1


def test_the_units_of_length_force_and_time_do_not_matter():
    mosaic, plant = pair()
    unit = np.array([1e3, 1.0])  # millimetres, and millimetres a millisecond
    other = models.Mosaic(plant.target * unit, 10.0, 2e-4, 7, bandwidth=0.02)
    for _ in range(250):
        state = plant.measure()
        u = mosaic.act(state)
        assert 1e6 * other.act(state * unit) == pytest.approx(u, abs=1e-3)
        plant.step(u)


def test_the_responsibilities_are_messages_on_the_graph():
    mosaic, plant = pair(plant={"dwell": 0.2})
    rows, shares = [], []
    for _ in range(30):
        row = mosaic.data(plant.measure())
        rows.append(row | {"u": mosaic.act(row["state"])})
        shares.append(mosaic.responsibility)
        plant.step(rows[-1]["u"])
    data = {name: np.array([row[name] for row in rows]) for name in ("state", "u")}
    post = fg.infer(mosaic.graph, data, mosaic.schedule, compiled=False)
    np.testing.assert_allclose(post["module"].probs, shares, atol=1e-6)
    assert shares[-1].dims == ("module",) and shares[-1].sum() == pytest.approx(1)


def test_it_learns_from_the_input_that_was_applied():
    mosaic, plant = pair(plant={"duration": 2.0})
    applied = 1e9  # the first call ignores it
    for _ in range(150):
        applied = 0.5 * mosaic.act(plant.measure(), applied)
        plant.step(applied)
    scales = mosaic.task.scales
    gain = (
        np.asarray(mosaic.stream.beliefs["predictor"])[0, 0, -1] * scales.increment / scales.input
    )
    assert gain == pytest.approx(plant.steps[0][1][1], rel=0.02)


def test_a_refused_call_changes_nothing_and_a_copy_goes_on_alike():
    (mosaic, plant), twins = pair(), pair()
    expected = inputs(*twins, 12)
    inputs(mosaic, plant, 6)
    for state, applied in [
        (np.array([np.inf, np.nan]), None),
        ([1.0], None),
        (None, np.nan),
        ("a", None),
        ([0, 0], np.array([np.inf])),
        ([1e200, 0], 3.0),
        ([0, 0], [1, 2]),
    ]:
        with pytest.raises(fg.DataError):
            mosaic.act(state, applied)
    np.testing.assert_array_equal(inputs(*copy.deepcopy((mosaic, plant)), 6), expected[6:])
    np.testing.assert_array_equal(inputs(mosaic, plant, 6), expected[6:])


def test_control_goes_on_through_gaps_and_learns_nothing_from_them():
    (mosaic, plant), rng = pair(), np.random.default_rng(0)
    inputs(mosaic, plant, 50)
    learned, errors = mosaic.stream.beliefs["predictor"].to_dataset(), []
    for _ in range(20):
        plant.step(mosaic.act(None))
    np.testing.assert_allclose(mosaic.stream.beliefs["predictor"].dof.max(), learned.dof.max())
    for _ in range(120):
        errors.append(plant.state[0] - plant.target[plant.time, 0])
        plant.step(mosaic.act(np.where(rng.random(2) < 0.2, np.nan, plant.measure())))
    assert np.abs(errors).max() < 0.003


def test_a_limit_far_above_any_input_does_not_open_spare_modules():
    mosaic, plant = pair(plant={"u_max": 1e5})
    trial = track(mosaic, plant)
    assert trial.used == 3 and trial.accuracy > 0.97 and trial.rmse < 0.002


def test_a_still_target_needs_scales_and_is_held_past_its_end():
    with pytest.raises(fg.GraphError, match="scales="):
        models.Mosaic(np.tile([0.3, 0.0], (50, 1)), 0.01, 200.0)
    with pytest.raises(fg.GraphError, match="scales="):
        models.Mosaic(np.c_[0.01 * np.arange(50), np.ones(50)], 0.01, 200.0)
    plant = SwitchingPlant(seed=0)
    found = inputs(models.Mosaic([[0.3, 0.0]], 0.01, 200.0, 0, scales=[0.1, 0.5]), plant, 1100)
    assert abs(found).max() <= 200 and plant.state[0] == pytest.approx(0.3, abs=0.003)


def test_the_bandwidth_is_capped_by_default_and_refused_if_given():
    target = SwitchingPlant(dt=0.1, seed=0).target
    assert models.Mosaic(target, 0.1, 200.0).bandwidth == pytest.approx(8)
    with pytest.raises(fg.GraphError, match="too high"):
        models.Mosaic(target, 0.1, 200.0, bandwidth=20.0)


@pytest.mark.parametrize(
    "bad",
    [
        {"dt": 0},
        {"u_max": np.inf},
        {"order": 3},
        {"target": np.ones((5, 3))},
        {"system": "x"},
        {"scales": {"speed": 1}},
        {"seed": -1},
    ],
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(fg.FactorGraphError):
        models.Mosaic(**{"target": SwitchingPlant(seed=0).target, "dt": 0.01, "u_max": 200} | bad)
    with pytest.raises(fg.GraphError, match="modules"):
        replace(Beam(), modules=0)


def test_a_trial_is_scored_over_its_second_half():
    regime = np.repeat([0, 1, 0, 1], 100)
    winner = np.roll(2 - regime, 3)
    trial = Trial(0.01, np.repeat([9.0, 2.0], 200)[:, None], regime, np.eye(4)[winner])
    assert (trial.used, trial.accuracy, trial.latency, trial.rmse) == pytest.approx(
        (2, 0.97, 0.03, 2)
    )


def test_a_trial_without_a_switch_has_no_latency():
    regime = np.zeros(100, int)
    assert Trial(0.01, np.zeros((100, 1)), regime, np.eye(2)[regime]).latency == 0


def test_the_demo_prints_scores_and_draws(tmp_path, capsys):
    demo.run(tmp_path)
    assert "The default: 3 modules" in capsys.readouterr().out
    assert (tmp_path / "mosaic.png").read_bytes().startswith(b"\x89PNG")
