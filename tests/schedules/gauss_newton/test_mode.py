"""The mode and Laplace's approximation, against SciPy's optimisers and dense algebra."""

import functools
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, stats

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.nodes import Categorical, Nonlinear, Normal, Poisson, StudentT
from factorgraph.schedules.gauss_newton import plan

SD = np.array([0.1, 0.1, 0.03])
NEWTON = schedules.GaussNewton()


def wrap(angle):
    return (angle + np.pi) % (2 * np.pi) - np.pi


def between(p, q):
    c, s, d = np.cos(p[2]), np.sin(p[2]), q - p
    return np.array([c * d[0] + s * d[1], c * d[1] - s * d[0], d[2]])


def compose(p, z):
    c, s = np.cos(p[2]), np.sin(p[2])
    return p + np.array([c * z[0] - s * z[1], s * z[0] + c * z[1], z[2]])


def laps(n=24, seed=0):
    """Return the poses of two laps, the pairs that were measured, and the measurements."""
    turn = np.linspace(0, 4 * np.pi, n, endpoint=False)
    truth = np.column_stack([5 * np.sin(turn), 5 - 5 * np.cos(turn), turn])
    a, b = np.r_[: n - 1, : n // 2 : 3], np.r_[1:n, n // 2 : n : 3]
    z = between(truth[a].T, truth[b].T).T + SD * np.random.default_rng(seed).normal(
        size=(len(a), 3)
    )
    z[:, 2] = wrap(z[:, 2])
    return truth, a, b, z


@functools.cache
def two_laps():
    return pose_graph(*laps()[1:3])


def pose_graph(a, b, anchor=1e-4):
    g = fg.Graph()
    pose, z = g.real("pose", ["x", "y", "heading"], over="node"), g.real("z", 3, over="edge")
    g.add(Nonlinear(z, between, pose.at(a), pose.at(b), cov=SD**2, angles=2))
    return g if anchor is None else g.add(Normal(pose.at(0), 0.0, cov=anchor))


def solved(residuals, start):
    """Return SciPy's optimum, the covariance there, and Laplace's evidence for unit noise."""
    options = {"jac": "3-point", "xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-12}
    found = optimize.least_squares(residuals, np.ravel(start), **options)
    precision, (m, n) = found.jac.T @ found.jac, found.jac.shape
    evidence = -found.cost - (m - n) / 2 * np.log(2 * np.pi) - np.linalg.slogdet(precision)[1] / 2
    return found.x, np.linalg.inv(precision), evidence


def pose_oracle(truth, a, b, z):
    def residuals(x):
        x = x.reshape(-1, 3)
        miss = between(x[a].T, x[b].T).T - z
        miss[:, 2] = wrap(miss[:, 2])
        return np.r_[x[0] / 0.01, (miss / SD).ravel()]

    return solved(residuals, truth)


def blocks(cov, size):
    return np.array([cov[i : i + size, i : i + size] for i in range(0, len(cov), size)])


def assert_poses(found, right):
    gap = np.asarray(found) - np.reshape(right, (-1, 3))
    assert_allclose(np.c_[gap[:, :2], wrap(gap[:, 2])], 0.0, atol=1e-6)


@pytest.mark.parametrize("cliques", [1, 50], ids=["normal equations", "rotations"])
def test_a_pose_graph_has_scipys_optimum_covariances_and_evidence(cliques, monkeypatch):
    monkeypatch.setattr(plan, "MANY_CLIQUES", cliques)
    truth, a, b, z = laps(36)
    mode, cov, evidence = pose_oracle(truth, a, b, z)
    post = fg.infer(pose_graph(a, b), {"z": z})
    assert isinstance(post.schedule, schedules.GaussNewton) and post.converged and not post.exact
    assert_poses(post["pose"].mean, mode)
    assert_allclose(post["pose"].cov, blocks(cov, 3), rtol=1e-5, atol=1e-9)
    assert_allclose(post.log_evidence, evidence - len(z) * np.log(SD).sum() + 3 * np.log(100))
    pose, both = post.problem.template.variables["pose"], np.r_[9:12, 90:93]
    joint = post.joint(pose.at(3), pose.at(30))
    assert_allclose(joint.cov, cov[np.ix_(both, both)], rtol=1e-5, atol=1e-9)
    assert_allclose(joint.mean, post["pose"].mean.values[[3, 30]].ravel())
    draws = post.sample(4000, seed=0)["pose"]
    assert_allclose(draws.mean("sample"), post["pose"].mean, atol=0.05)
    assert_allclose(draws.std("sample"), post["pose"].std, rtol=0.06)


@settings(max_examples=3, deadline=None, derandomize=True)
@given(st.integers(0, 100), st.sampled_from([0.0, 0.3, 0.6]))
def test_the_mode_does_not_depend_on_the_guess(seed, error):
    truth, a, b, z = laps(seed=seed)
    guess = truth + error * np.random.default_rng(seed).normal(size=truth.shape)
    guess[seed % 24] = np.nan
    post = fg.infer(two_laps(), {"z": z}, schedules.GaussNewton(guess={"pose": guess}))
    assert_poses(post["pose"].mean, pose_oracle(truth, a, b, z)[0])


def test_poses_as_children_and_a_vague_prior_on_each():
    truth, a, b, z = laps()
    g = fg.Graph()
    pose = g.real("pose", 3, over="node")
    moves = xr.DataArray(z, dims=("entry", "z"))
    g.add(Nonlinear(pose.at(b), compose, pose.at(a), moves, cov=SD**2, angles=2))
    g.add(Normal(pose.at(0), 0.0, cov=1e-4), Normal(pose, 0.0, cov=1e12))
    post = fg.infer(g)
    assert_poses(post["pose"].mean, pose_oracle(truth, a, b, z)[0])
    assert abs(post["pose"].mean[:, 2]).max() <= np.pi


def test_an_exact_anchor_and_a_far_origin_change_nothing_else():
    truth, a, b, z = laps()
    near = fg.infer(pose_graph(a, b, 0.0), {"z": z}, NEWTON)
    g, origin = pose_graph(a, b, None), np.array([5e6, 4e5, 0.0])
    far = fg.infer(g.add(Normal(g.variables["pose"].at(0), origin, cov=0.0)), {"z": z}, NEWTON)
    assert_poses(near["pose"].mean, pose_oracle(truth, a, b, z)[0])
    assert_poses(far["pose"].mean - origin, near["pose"].mean.values)
    assert_allclose(far["pose"].cov, near["pose"].cov, atol=1e-8)
    assert not near["pose"].cov[0].any()


def test_a_direction_that_nothing_pins_down_is_named():
    _, a, b, z = laps()
    post = fg.infer(pose_graph(a, b, None), {"z": z}, NEWTON)
    with pytest.raises(fg.ImproperError, match=r"nothing pins it down.*pose\['x'\]"):
        post["pose"].mean  # noqa: B018
    with pytest.raises(fg.ImproperError, match="pose"):
        post.log_evidence  # noqa: B018


def test_converged_tells_the_truth():
    truth, _a, _b, z = laps()
    g, guess = two_laps(), {"pose": truth + 0.4}
    with pytest.warns(fg.ConvergenceWarning, match="standard deviations"):
        assert not fg.infer(g, {"z": z}, schedules.GaussNewton(guess, iterations=2)).converged
    fixed = fg.infer(g, {"z": z}, schedules.GaussNewton(guess, iterations=1, tol=0))
    assert not fixed.converged and fixed.iterations == 1
    assert_allclose(fixed["pose"].mean, guess["pose"])


def test_each_member_of_a_batch_has_its_own_answer_gaps_and_guess():
    (truth, _a, _b, one), other = laps(), laps(seed=1)[3]
    other[-1], other[3, 0] = np.nan, np.nan
    g, runs = two_laps(), {"run": ["p", "q"]}
    z = xr.DataArray([one, other], runs, ("run", "edge", "z"))
    guess = xr.DataArray([truth + 0.5, truth], {"run": ["q", "p"]}, ("run", "node", "pose"))
    for data in (z, z.chunk(run=1)):
        post = fg.infer(g, {"z": data}, schedules.GaussNewton({"pose": guess}))
        for run, own in zip("pq", (one, other), strict=True):
            alone = fg.infer(g, {"z": own}, NEWTON)
            assert_poses(post["pose"].mean.sel(run=run), alone["pose"].mean.values)
            assert_allclose(post["pose"].cov.sel(run=run), alone["pose"].cov, atol=1e-7)
            assert_allclose(post.log_evidence.sel(run=run), alone.log_evidence, atol=1e-5)


def test_a_guess_is_matched_by_its_labels_and_picks_the_mode():
    g = fg.Graph()
    x, y = g.real("x", 1, over="site"), g.real("y", 1, over="site")
    g.add(Nonlinear(y, np.square, x, cov=0.01))
    data, guess = pd.Series({"a": 4.0, "b": 9.0}), pd.Series({"b": 1.0, "a": -1.0})
    post = fg.infer(g, {"y": data}, schedules.GaussNewton({x: guess}))
    assert_allclose(post["x"].mean[:, 0], [-2, 3])
    assert_allclose(abs(fg.infer(g, {"y": data})["x"].mean[:, 0]), [2, 3])  # zero is a saddle
    for bad, error in [({"w": 1.0}, "'w'"), ({"x": np.ones(5)}, "guess.*5"), ({"x": "a"}, "guess")]:
        with pytest.raises(fg.FactorGraphError, match=error):
            fg.infer(g, {"y": data}, schedules.GaussNewton(bad))


@pytest.mark.parametrize(
    ("function", "guess", "mode"),
    [
        (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1.0], [1, 1]),
        (np.arctan, [5.0, -4.0], [0, 0]),
        (np.log, [50.0, 0.01], [1, 1]),
        (
            lambda x: [1e4 * x[0] * x[1] - 1, np.exp(-x).sum() - 1.0001],
            [0.0, 1.0],
            [1.0981593e-5, 9.106146],
        ),
    ],
)
@pytest.mark.parametrize("noise", [1e-4, 0.0])
def test_steps_that_overshoot_or_leave_the_domain_are_shortened(function, guess, mode, noise):
    g = fg.Graph()
    g.add(Nonlinear(g.real("y", 2), function, g.real("x", 2), cov=noise))
    post = fg.infer(g, {"y": [0.0, 0.0]}, schedules.GaussNewton({"x": guess}), compiled=False)
    assert_allclose(post["x"].mean, mode, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("curve", "truth", "end"),
    [
        (lambda a, k, c, t: a * np.exp(-k * t) + c, [3, 0.7, 1], 5),
        # Gauss-Newton steps, however shortened, send this rate to where it has no effect.
        (lambda a, b, k, t: a / (1 + np.exp(b - k * t)), [72, 2.6, 0.07], 80),
    ],
)
def test_a_curve_is_fitted_without_a_prior_or_a_guess(curve, truth, end):
    g, t = fg.Graph(), np.linspace(end / 10, end, 12)
    y, p = g.real("y", 1, over="case"), [g.real(name) for name in "abc"]
    g.add(Nonlinear(y, curve, *p, g.input("t", 1, over="case"), cov=0.01))
    readings = curve(*truth, t) + 0.1 * np.sin(9 * t)
    right = solved(lambda p: (curve(*p, t) - readings) / 0.1, truth)[0]
    best = fg.most_probable(g, {"t": t, "y": readings})
    assert_allclose(np.ravel([best[name] for name in "abc"]), right, rtol=1e-6)


def test_a_function_that_is_undefined_at_the_start_asks_for_a_guess():
    g = fg.Graph()
    g.add(Nonlinear(g.real("y", 1), np.log, g.real("x", 1), cov=1.0))
    with pytest.raises(fg.DataError, match=r"returns.*nan.*guess"):
        fg.infer(g, {"y": 0.0}, schedules.GaussNewton({"x": -1.0}))


def test_a_relation_without_noise_is_a_constraint():
    g = fg.Graph()
    x, radius = g.real("x", 2), g.real("radius", 1)
    g.add(Normal(x, [3.0, 4.0], cov=1.0), Nonlinear(radius, np.linalg.norm, x, cov=0.0))
    post = fg.infer(g, {"radius": 4.0}, schedules.GaussNewton({"x": [4.0, 0.0]}), compiled=False)
    assert_allclose(post["x"].mean, [2.4, 3.2], atol=1e-6)
    with pytest.warns(fg.ConvergenceWarning, match="without noise"):
        assert not fg.infer(
            g, {"radius": -1.0}, schedules.GaussNewton(iterations=20), compiled=False
        ).converged


def test_heavy_tails_and_counts_have_their_modes_and_true_curvatures():
    g, y, counts = fg.Graph(), np.array([0.9, 1.2, 1.05, 30.0, np.nan]), np.array([2.0, 5, 3, 0, 4])
    x = g.real("x", 1)
    g.add(StudentT(g.real("y", 1, over="case"), x, 0.2, 3), Poisson(g.real("n", 1, over="case"), x))

    def cost(at):
        return (
            -stats.t.logpdf(y[:4], 3, at, 0.2).sum()
            - stats.poisson.logpmf(counts, np.exp(at)).sum()
        )

    mode = optimize.minimize_scalar(cost, (0.9, 1.1), tol=1e-12).x
    curvature = (cost(mode + 1e-4) - 2 * cost(mode) + cost(mode - 1e-4)) / 1e-8
    post = fg.infer(g, {"y": y, "n": counts}, NEWTON)
    assert_allclose(post["x"].mean, mode, atol=1e-7)
    assert_allclose(post["x"].var, 1 / curvature, rtol=1e-3)
    assert_allclose(post.log_evidence, np.log(2 * np.pi / curvature) / 2 - cost(mode), atol=1e-3)
    assert_allclose(post["y"].mean[-1], mode)


def test_a_false_loop_closure_is_outvoted():
    truth, a, b, z = laps()
    a, b, z = np.r_[a, 2], np.r_[b, 9], np.r_[z, [[0.0, 0.0, 0.0]]]
    g = fg.Graph()
    pose, true, seen = (
        g.real("pose", 3, over="node"),
        g.real("true", 3, over="edge"),
        g.real("z", 3, over="edge"),
    )
    g.add(Nonlinear(true, between, pose.at(a), pose.at(b), cov=0.0, angles=2))
    g.add(StudentT(seen, true, SD, 4), Normal(pose.at(0), 0.0, cov=1e-4))

    def residuals(x):
        miss = between(x.reshape(-1, 3)[a].T, x.reshape(-1, 3)[b].T).T - z
        miss = np.c_[miss[:, :2], wrap(miss[:, 2])] / SD
        return np.r_[x[:3] / 0.01, (np.sign(miss) * np.sqrt(5 * np.log1p(miss**2 / 4))).ravel()]

    post = fg.infer(g, {"z": z}, schedules.GaussNewton({"pose": truth}))
    assert_poses(post["pose"].mean, solved(residuals, post["pose"].mean.values + 1e-3)[0])
    assert abs(post["pose"].mean - truth)[:, :2].max() < 1


def test_a_linear_graph_is_solved_exactly_and_unknown_modes_are_refused():
    g = fg.Graph()
    x, y, s = (
        g.real("x", 1, over="time"),
        g.real("y", 1, over="time"),
        g.discrete("s", 2, over="time"),
    )
    g.add(
        Normal(x, x.prev, cov=fg.select([1.0, 2.0], s)),
        Normal(y, x, cov=1.0),
        Categorical(s, [0.3, 0.7]),
    )
    data = {"y": [1.0, np.nan, 4.0], "s": [0, 1, 0]}
    post, right = fg.infer(g, data, NEWTON), fg.infer(g, data, compiled=False)
    assert post.exact
    xr.testing.assert_allclose(post.to_dataset(), right.to_dataset())
    assert_allclose(post.log_evidence, right.log_evidence)
    with pytest.raises(fg.ScheduleError, match="discrete and unknown"):
        fg.infer(g, {"y": data["y"]}, NEWTON)


def test_the_debugger_shows_each_iteration_and_takes_another_estimate():
    truth, a, b, z = laps()
    g = two_laps()
    run = fg.start(g, {"z": z}, schedules.GaussNewton({"pose": truth}))
    first = run.step()
    assert first.receiver == "pose" and first.pass_name == "iteration 0"
    assert first.message["residual"].shape == (len(z), 3)
    step = run.until(edge="estimate")
    assert_allclose(step.message["pose_mean"], truth)
    assert_allclose(run.belief("pose").mean, truth)
    run.replace(pose_mean=truth + 0.1)
    costs = [each.message["cost"].item() for each in run if each.edge == "estimate"]
    assert costs[0] > step.message["cost"] and (np.diff(costs) < 1e-9).all()
    assert_poses(run.finish()["pose"].mean, pose_oracle(truth, a, b, z)[0])
    with warnings.catch_warnings(action="error"):
        assert not fg.start(g, {"z": z}).diagnose().unsettled


def test_a_saved_schedule_and_posterior_load(tmp_path):
    truth, _a, _b, z = laps()
    g, how = two_laps(), schedules.GaussNewton({"pose": truth})
    post = fg.infer(g, {"z": z}, how)
    fg.save(how, tmp_path / "how.nc")
    fg.save(post, tmp_path / "post.nc", own=[between])
    again = fg.infer(g, {"z": z}, fg.load(tmp_path / "how.nc"))
    xr.testing.assert_allclose(
        fg.load(tmp_path / "post.nc", own=[between])["pose"].cov, again["pose"].cov
    )


def test_an_explanation_from_joint_propagation_tells_whether_that_converged():
    g = fg.Graph()
    x = g.real("x")
    g.add(Normal(x, 0.0, cov=1.0), nodes.Poisson(g.real("y", over="case"), x))
    with pytest.warns(fg.ConvergenceWarning):
        best = fg.most_probable(g, {"y": [3.0, 5.0]}, schedules.JointPropagation(iterations=1))
    assert not best.converged
