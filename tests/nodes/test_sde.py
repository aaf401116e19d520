"""Dynamics in continuous time, against dense Gaussian processes and SciPy's integrators."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import linalg, stats
from scipy.integrate import quad_vec, solve_ivp

import factorgraph as fg
from factorgraph.nodes import SDE, Categorical, Cost, Normal, Stationary

F = np.array([[0.0, 1.0], [-4.0, -0.6]])
G, Q, R = np.array([[0.0], [1.5]]), np.diag([0.0, 0.3]), 0.04


def over_step(F, B, Q, dt):
    """Return the transition, the response to held inputs and the noise, by quadrature."""

    def integral(f):
        return quad_vec(lambda t: f(linalg.expm(F * t)), 0, dt, epsabs=1e-14, epsrel=1e-12)[0]

    return linalg.expm(F * dt), integral(lambda A: A @ B), integral(lambda A: A @ Q @ A.T)


def dense(times, y, u, drifts=None):
    """Condition the whole Gaussian process, which starts at N(0, I), on its first component."""
    mean, cov = np.zeros(2), np.eye(2)
    for t, dt in enumerate(np.diff(times)):
        A, B, W = over_step(F if drifts is None else drifts[t], G, Q, dt)
        mean, cross = np.append(mean, A @ mean[-2:] + B[:, 0] * u[t]), A @ cov[-2:]
        cov = np.block([[cov, cross.T], [cross, cross[:, -2:] @ A.T + W]])
    seen = ~np.isnan(y)
    C = np.eye(len(mean))[::2][seen]
    S = C @ cov @ C.T + R * np.eye(len(C))
    K = cov @ C.T @ np.linalg.inv(S)
    means, variances = mean + K @ (y[seen] - C @ mean), np.diag(cov - K @ C @ cov)
    evidence = stats.multivariate_normal(C @ mean, S).logpdf(y[seen])
    return means.reshape(-1, 2), variances.reshape(-1, 2), evidence


def spring(drift=lambda x, u: [F @ x.prev + G @ u.prev], step=None, timer=False, **options):
    g = fg.Graph(step=step)
    x, y = g.real("x", ["pos", "vel"], over="time"), g.real("y", over="time")
    u = g.input("u", over="time")
    options = {"diffusion": Q, **options} | ({"dt": g.input("dt", over="time")} if timer else {})
    return g.add(Normal(x.first, 0, 1), SDE(x, *drift(x, u), **options), Normal(y, x["pos"], R))


def log(n=7, seed=0):
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.exponential(0.6, n))
    return pd.DataFrame(rng.normal(size=(n, 2)), times, ["y", "u"])


def as_function(x, u):
    return lambda x, u: F @ x + G @ u, x.prev, u.prev


@pytest.mark.parametrize("compiled", [False, True])
def test_an_affine_drift_on_random_times_is_the_dense_gaussian_process(compiled):
    frame = log()
    frame.iloc[3, 0] = np.nan
    post = fg.infer(spring(), frame, compiled=compiled)
    mean, var, evidence = dense(frame.index, frame.y.values, frame.u.values)
    assert post.exact
    assert_allclose(post["x"].mean, mean, atol=1e-10)
    assert_allclose(post["x"].var, var, atol=1e-10)
    assert_allclose(post.log_evidence, evidence, atol=1e-10)
    assert list(post) == ["x", "y", "u"]


def one_step(drift, start, dt, diffusion, compiled=False, **options):
    g = fg.Graph()
    x = g.real("x", len(start), over="time")
    g.add(Normal(x.first, start, 0.0), SDE(x, *drift(x), dt=dt, diffusion=diffusion, **options))
    belief = fg.infer(g, None, fg.schedules.Filter(), sizes={"time": 2}, compiled=compiled)["x"]
    return belief.mean.values[1], belief.cov.values[1]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(1, 4), st.sampled_from([1e-4, 0.3, 2.0]), st.booleans())
def test_any_affine_drift_is_discretised_exactly(seed, n, dt, singular):
    rng = np.random.default_rng(seed)
    A, L, (b, start) = rng.normal(size=(n, n)), rng.normal(size=(n, 1)), rng.normal(size=(2, n))
    A = np.triu(A, 1) if singular else A
    mean, cov = one_step(lambda x: [A @ x.prev + b], start, dt, L @ L.T)
    E, offset, W = over_step(A, b, L @ L.T, dt)
    assert_allclose(mean, E @ start + offset, rtol=1e-10)
    assert_allclose(cov, W, atol=1e-10 * abs(W).max())


@pytest.mark.parametrize("dt", [1.0, 1e6])
def test_a_slow_decay_survives_beside_a_very_fast_one(dt):
    rates = np.array([1e12, 0.5])
    mean, cov = one_step(lambda x: [-rates * x.prev], [1.0, 1.0], dt, [2.0, 3.0])
    assert_allclose(mean, np.exp(-rates * dt), rtol=1e-12)
    assert_allclose(np.diag(cov), -np.expm1(-2 * rates * dt) * [2, 3] / (2 * rates), rtol=1e-12)


def test_the_step_may_be_a_number_an_input_dates_or_the_graphs():
    frame = log().set_axis(0.25 * np.arange(7))
    want = dense(frame.index, frame.y.values, frame.u.values)[2]
    plain = {name: column.values for name, column in frame.items()}
    dates = pd.Timestamp("2024-03-31", tz="Europe/London") + pd.to_timedelta(frame.index, "s")
    for g, data in [
        (spring(dt=0.25), plain),
        (spring(dt=pd.Timedelta("250ms")), plain),
        (spring(timer=True), plain | {"dt": np.full(7, 0.25)}),
        (spring(), frame.set_axis(dates)),
        (spring(), frame.reset_index(names="time")),
        (spring(step="250ms"), plain),
    ]:
        assert_allclose(fg.infer(g, data, compiled=False).log_evidence, want)


def test_labelled_arrays_are_matched_by_name():
    def turned(M):
        return fg.array(pd.DataFrame(M, ["pos", "vel"], ["pos", "vel"]).iloc[::-1, ::-1])

    g = spring(lambda x, u: [turned(F) @ x.prev + G @ u.prev], diffusion=turned(Q))
    frame = log(4)
    want = dense(frame.index, frame.y.values, frame.u.values)[2]
    assert_allclose(fg.infer(g, frame, compiled=False).log_evidence, want)


def test_modes_pick_the_drift_on_uneven_times():
    drifts, stay, frame = np.array([F, 3 * F.T]), np.array([[0.8, 0.2], [0.4, 0.6]]), log(3)
    g = fg.Graph()
    x, y, u = g.real("x", 2, over="time"), g.real("y", over="time"), g.input("u", over="time")
    s = g.discrete("s", 2, over="time")
    g.add(Categorical(s.first, [0.5, 0.5]), Categorical(s, fg.select(stay, s.prev)))
    g.add(Normal(x.first, 0, 1), Normal(y, x[0], R))
    g.add(SDE(x, fg.select(drifts, s) @ x.prev + G @ u.prev, diffusion=Q))
    want = sum(
        stay.mean(0)[a]
        * stay[a, b]
        * np.exp(dense(frame.index, *frame.values.T, drifts[[a, b]])[2])
        for a, b in itertools.product(range(2), repeat=2)
    )
    post = fg.infer(g, frame, fg.schedules.Exact(), compiled=False)
    assert_allclose(post.log_evidence, np.log(want))


def test_each_member_of_a_batch_may_have_its_own_steps():
    frames = [log(4, seed) for seed in (1, 2)]
    rows = [x.assign(dt=np.diff(x.index, prepend=np.nan)) for x in frames]
    data = {k: xr.DataArray([x[k].values for x in rows], dims=["run", "time"]) for k in rows[0]}
    want = [dense(x.index, *x.values.T)[2] for x in frames]
    assert_allclose(fg.infer(spring(timer=True), data, compiled=False).log_evidence, want)


def test_a_stationary_start_gives_the_matern_process():
    g, rate, frame = fg.Graph(), 1.7, log()
    x, y = g.real("x", 2, over="time"), g.real("y", over="time")
    drift = np.array([[0, 1], [-(rate**2), -2 * rate]]) @ x.prev
    g.add(Stationary(x), SDE(x, drift, diffusion=[0, 4 * rate**3]), Normal(y, x[0], R))
    apart = rate * abs(np.subtract.outer(frame.index.values, frame.index.values))
    want = stats.multivariate_normal(cov=(1 + apart) * np.exp(-apart) + R * np.eye(7))
    assert_allclose(fg.infer(g, frame[["y"]], compiled=False).log_evidence, want.logpdf(frame.y))


def test_a_forecast_is_at_any_later_times_and_holds_the_inputs():
    frame = log()
    frame.iloc[4:, 0], frame.iloc[4:, 1] = np.nan, frame.u.iloc[3]
    mean, var, _ = dense(frame.index, *frame.values.T)
    post = fg.infer(spring(), frame[:4], compiled=False)
    for ahead in post.forecast(frame.index[4:]), post.forecast(3, {"u": frame.u.iloc[4:]}):
        assert_allclose(ahead["x"].mean, mean[4:], atol=1e-10)
        assert_allclose(ahead["x"].var, var[4:], atol=1e-10)
        assert ahead["x"].mean.indexes["time"].equals(frame.index[4:])
    with pytest.raises(fg.DataError, match="does not follow"):
        post.forecast(frame.index[3:])
    with pytest.raises(fg.DataError, match="follow no calendar"):
        post.forecast(2)


def test_draws_have_the_moments_of_the_process():
    frame = log(3)
    mean, var, _ = dense(frame.index, *frame.values.T)
    draws = fg.sample(spring(), frame, 100, seed=0, compiled=False)["x"]
    assert_allclose((draws.mean("sample") - mean) / np.sqrt(var), 0, atol=0.4)
    assert_allclose(draws.var("sample"), var, rtol=0.5)


def test_a_fit_on_uneven_times_finds_the_maximum_and_its_curvature():
    from scipy.optimize import minimize

    rng = np.random.default_rng(0)
    times = np.cumsum(rng.exponential(0.5, 60))

    def cov(rate, q):
        return q / (2 * rate) * np.exp(-rate * abs(times - times[:, None])) + R * np.eye(60)

    def loss(p):
        return -stats.multivariate_normal(cov=cov(*abs(p))).logpdf(readings)

    readings = rng.multivariate_normal(np.zeros(60), cov(0.8, 2.0))
    g = fg.Graph()
    x, y = g.real("x", over="time"), g.real("y", over="time")
    rate, q = fg.Parameter("rate", 0.3, bounds=(0, None)), fg.Parameter("q", 1.0)
    g.add(Stationary(x), SDE(x, -rate * x.prev, diffusion=q), Normal(y, x, R))
    fit = fg.fit(g, {"y": pd.Series(readings, times)})
    best = minimize(loss, [0.8, 2.0], method="Nelder-Mead", tol=1e-6).x
    assert_allclose([fit["rate"], fit["q"]], best, rtol=1e-3)
    h = 1e-3 * np.eye(2)
    bend = [
        [
            loss(best + a + b) - loss(best + a - b) - loss(best - a + b) + loss(best - a - b)
            for a in h
        ]
        for b in h
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(bend) / 4e-6)))
    assert_allclose([fit.stderr["rate"], fit.stderr["q"]], errors, rtol=1e-2)


@pytest.mark.parametrize("dt", [None, fg.Parameter("dt", 1.0)])
def test_a_parameter_cannot_take_the_diffusion_below_zero_even_where_the_step_would_hide_it(dt):
    g, frame = spring(diffusion=[1.0, fg.Parameter("q", 1.0)], dt=dt), log(3).set_axis([0, 1, 2])
    with pytest.raises(fg.GraphError, match="diffusion has a negative"):
        fg.infer(g, frame, parameters={"q": -1e-3})


@pytest.mark.parametrize("options", [{"dt": 0.2}, {"step": 0.2}])
def test_a_plan_has_the_gain_of_the_sampled_plant(options):
    g = spring(**options)
    g.add(Cost(g["x"]), Cost(g["u"]))
    A, B, _ = over_step(F, G, Q, 0.2)
    want = -np.linalg.solve(1 + B.T @ B, B.T @ A) @ [1.0, 2.0]
    assert_allclose(fg.plan(g, "u", 2, start=[1.0, 2.0], compiled=False).action, want)


def test_a_controller_filters_by_the_stamps_and_plans_by_its_own_steps():
    g, frame = spring(), log(3)
    g.add(Cost(g["x"]), Cost(g["u"]))
    controller = fg.Controller(g, "u", 2, data={"time": [0, 0.2]}, compiled=False)
    acts = [controller.act({"y": y, "time": t})[0] for t, y in frame.y.items()]
    A, B, _ = over_step(F, G, Q, 0.2)
    state = dense(frame.index, frame.y.values, acts)[0][-1]
    assert_allclose(acts[-1], -np.linalg.solve(1 + B.T @ B, B.T @ A) @ state)


def test_a_saved_graph_gives_the_same_answer_and_takes_another_sde(tmp_path):
    fg.save(g := spring(), tmp_path / "spring.fg")
    again = fg.load(tmp_path / "spring.fg")
    z = again.real("z", over="time")
    again.add(Normal(z.first, 0, 1), SDE(z, 0.0, diffusion=2.0))
    post, frame = fg.infer(again, log(3), compiled=False), log(3)
    assert_allclose(post.log_evidence, fg.infer(g, frame, compiled=False).log_evidence)
    assert_allclose(post["z"].var[:, 0], 1 + 2 * (frame.index - frame.index[0]))


def oscillator(x):
    return np.array([x[1], 3 * (1 - x[0] ** 2) * x[1] - x[0]])


@pytest.mark.parametrize(("dt", "compiled"), [(0.3, False), (12.0, True)])
def test_a_function_and_its_noise_follow_scipy(dt, compiled):
    def both(t, z):
        J = np.array([[0, 1], [-6 * z[0] * z[1] - 1, 3 * (1 - z[0] ** 2)]])
        spread = J @ z[2:].reshape(2, 2)
        return np.append(oscillator(z), spread + spread.T + Q)

    want = solve_ivp(both, (0, dt), [1.0, 0.5, 0, 0, 0, 0], "DOP853", rtol=1e-12, atol=1e-14).y
    mean, cov = one_step(lambda x: [oscillator, x.prev], [1.0, 0.5], dt, Q, compiled)
    assert_allclose(mean, want[:2, -1], atol=1e-6)
    assert_allclose(cov.ravel(), want[2:, -1], rtol=1e-4)


@pytest.mark.parametrize("method", ["sigma", "linearise"])
def test_a_linear_function_gives_the_exact_answer(method):
    frame = log(3)
    post = fg.infer(spring(as_function, method=method), frame, compiled=False)
    mean, var, evidence = dense(frame.index, *frame.values.T)
    assert not post.exact
    assert_allclose(post["x"].mean, mean, atol=1e-6)
    assert_allclose(post["x"].var, var, atol=1e-6)
    assert_allclose(post.log_evidence, evidence, atol=1e-6)


def test_a_stiff_plant_is_followed_even_at_rest_or_else_refused_by_name():
    g = fg.Graph()
    x, rate = g.real("x", over="time"), fg.Parameter("rate", 500.0)
    drift = SDE(x, lambda x, k: -k * np.sin(x), x.prev, rate, dt=1, diffusion=2, method="linearise")
    g.add(Normal(x.first, 0, 1), drift)
    options = {"schedule": fg.schedules.Filter(), "sizes": {"time": 3}, "compiled": True}
    assert_allclose(fg.infer(g, **options)["x"].var[1:], 1 / 500, rtol=1e-3)
    with pytest.raises(fg.DataError, match=r"drift of SDE\(x \| x.prev\) is too stiff"):
        fg.infer(g, parameters={"rate": 1e8}, **options)


def test_friction_that_sticks_is_refused_and_not_stepped_over():
    def sliding(x):
        return np.array([x[1], -x[0] - 0.3 * np.sign(x[1])])

    with pytest.raises(fg.DataError, match="jumps"):
        one_step(lambda x: [sliding, x.prev], [-0.2, 1e-9], 1.0, 0.0, None)


def test_a_function_may_take_components_and_need_not_be_traceable():
    def swing(speed, angle):
        return [speed[0], -math.sin(angle[0])]

    want = solve_ivp(lambda t, z: swing(z[1:], z), (0, 0.4), [2.0, 0], rtol=1e-11, atol=1e-12).y
    mean, _ = one_step(lambda x: [swing, x.prev[1], x.prev[0]], [2.0, 0.0], 0.4, 0.0)
    assert_allclose(mean, want[:, -1], atol=1e-7)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, z: [SDE(x, -x, dt=1)], "Write the moving state as x.prev"),
        (lambda x, z: [SDE(x, -x.prev, dt=0)], "must be positive"),
        (lambda x, z: [SDE(x, np.sin, x.prev, dt=-1)], "must be positive"),
        (lambda x, z: [SDE(x, -x.prev, dt=[1, 2])], "must be one number"),
        (lambda x, z: [SDE(x, -x.prev, diffusion=-1)], "diffusion has a negative"),
        (lambda x, z: [SDE(x, np.sin, 2 * x.prev)], "mixes the state"),
        (lambda x, z: [SDE(x, z.prev), SDE(z, -x.prev)], "also moves during the step"),
        (lambda x, z: [SDE(x, x.prev), Stationary(x)], "no stationary distribution"),
    ],
)
def test_a_faulty_equation_is_refused(make, message):
    g = fg.Graph()
    with pytest.raises(fg.GraphError, match=message):
        _ = g.add(*make(g.real("x", over="time"), g.real("z", over="time"))).template


@pytest.mark.parametrize(
    ("times", "message"),
    [([0, 1, 1], "twice"), ([0, 2, 1], "increasing order"), (list("abc"), "neither dates")],
)
def test_times_that_repeat_or_run_backward_are_refused(times, message):
    with pytest.raises(fg.DataError, match=message):
        fg.infer(spring(), log(3).set_axis(times))


def test_a_step_that_is_absent_or_not_positive_is_refused():
    plain = {"y": np.zeros(3), "u": np.zeros(3)}
    with pytest.raises(fg.DataError, match="takes its steps from the times"):
        fg.infer(spring(), plain)
    for g in spring(timer=True), spring(as_function, timer=True):
        with pytest.raises(fg.DataError, match=r"time 2.*run backward"):
            fg.infer(g, plain | {"dt": [1.0, 1.0, 0.0]})


@pytest.mark.parametrize("cycles", [24, 48, 168])
def test_forcing_with_a_whole_number_of_cycles_in_a_step_is_followed(cycles):
    def drift(x, cycles):
        return np.array([np.cos(2 * np.pi * cycles * x[1] + 0.4) - 0.3 * x[0], 1.0])

    g = fg.Graph()
    x = g.real("x", ["level", "clock"], over="time")
    forced = SDE(x, drift, x.prev, float(cycles), dt=1.0, method="linearise")
    post = fg.infer(g.add(Normal(x.first, [1.0, 0.0], cov=0.0), forced), sizes={"time": 2})
    steady = (np.exp(0.4j) / (0.3 + 2j * np.pi * cycles)).real
    assert_allclose(post["x"].mean[1, 0], steady + (1 - steady) * np.exp(-0.3), atol=1e-5)
