"""Kalman smoothers, hidden Markov models and switching filters, as a user would draw them."""

import functools
import os
import subprocess
import sys
import tempfile

import numpy as np
from contest import Contest, Row
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Normal


def jax64():
    import jax

    jax.config.update("jax_enable_x64", True)
    return jax


def random_system(rng, n, p, lead=()):
    def cov(size):
        half = rng.normal(size=(*lead, size, size))
        return half @ half.mT / size + 0.1 * np.eye(size)

    A = 0.95 * np.linalg.qr(rng.normal(size=(*lead, n, n)))[0]
    return A, cov(n), rng.normal(size=(*lead, p, n)), cov(p)


def arma_system(rng, n, p):
    """An ARMA(n, 2) process in companion form: one source of noise, and exact readings."""
    A, C = np.eye(n, k=-1), np.zeros((p, n))
    A[0], C[:, :3] = 0.8 * rng.dirichlet(np.ones(n)), [1, 0.3, 0.2]
    return A, np.diag(np.eye(n)[0]), C, np.zeros((p, p))


def independent_sensors(rng, n, p):
    A, Q, C, _ = random_system(rng, n, p)
    return A, Q, C, np.diag(rng.uniform(0.5, 1.5, p))


def banded_system(rng, n, p):
    """Heat in a rod, read at a few places."""
    A = 0.6 * np.eye(n) + 0.19 * (np.eye(n, k=1) + np.eye(n, k=-1))
    return A, np.diag(rng.uniform(0.5, 1.5, n)), np.eye(n)[:: n // p], np.eye(p)


def linear_graph(A, Q, C, R):
    g = fg.Graph()
    x, y = g.real("x", len(A), over="time"), g.real("y", len(C), over="time")
    return g.add(Normal(x.first, 0.0, 1.0), Normal(x, A @ x.prev, Q), Normal(y, C @ x, R))


def with_gaps(rng, y, share):
    return np.where(rng.random(y.shape) < share, np.nan, y)


def same_arrays(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert_allclose(a, b, rtol=1e-6, atol=1e-6)


def smoothed(g, data):
    post = fg.infer(g, data)
    return post["x"].mean, post["x"].cov, post.log_evidence


def kalman(n, p, length, missing, make=random_system):
    from statsmodels.tsa.statespace import kalman_smoother as ks

    rng = np.random.default_rng(1)
    A, Q, C, R = system = make(rng, n, p)
    g = linear_graph(*system)
    y = with_gaps(rng, fg.sample(g, sizes={"time": length}, seed=rng)["y"].values, missing)
    g = linear_graph(*system)
    peer = ks.KalmanSmoother(
        p, n, n, design=C, obs_cov=R, transition=A, selection=np.eye(n), state_cov=Q
    )
    peer.bind(y.copy())
    peer.initialize_known(np.zeros(n), np.eye(n))
    peer.smoother_output = ks.SMOOTHER_STATE | ks.SMOOTHER_STATE_COV
    peer.filter_univariate = make is independent_sensors  # its quickest way with those

    def theirs():
        found = peer.smooth()
        return found.smoothed_state.T, found.smoothed_state_cov.T, found.llf

    return Contest(lambda: smoothed(g, {"y": y}), {"statsmodels": theirs}, same_arrays)


def weekly_season(prior):
    """A trend and a season of 52 on the Mauna Loa record. With no `prior` the start is flat."""
    from statsmodels.datasets import co2
    from statsmodels.tsa.statespace import kalman_smoother as ks

    n, y = 53, co2.load_pandas().data.to_numpy(copy=True)
    A, C, Q = np.eye(n, k=-1), np.zeros((1, n)), np.zeros((n, n))
    A[:3], C[0, [0, 2]], Q[:3, :3] = 0.0, 1.0, np.diag([0.05, 1e-6, 1e-4])
    A[:2, :2], A[2, 2:] = [[1, 1], [0, 1]], -1.0
    g = fg.Graph()
    x, z = g.real("x", n, over="time"), g.real("y", 1, over="time")
    g.add(Normal(x, A @ x.prev, Q), Normal(z, C @ x, 0.07))
    peer = ks.KalmanSmoother(
        1, n, n, design=C, obs_cov=[[0.07]], transition=A, selection=np.eye(n), state_cov=Q
    )
    peer.bind(y.copy())
    peer.smoother_output = ks.SMOOTHER_STATE | ks.SMOOTHER_STATE_COV
    if prior is None:
        peer.initialize_diffuse()
    else:
        g.add(Normal(x.first, 0.0, prior))
        peer.initialize_known(np.zeros(n), prior * np.eye(n))

    def theirs():
        found = peer.smooth()
        return found.smoothed_state.T, found.smoothed_state_cov.T

    return Contest(lambda: smoothed(g, {"y": y})[:2], {"statsmodels": theirs}, same_arrays)


def batch(missing):
    import xarray as xr

    jax = jax64()
    from dynamax.linear_gaussian_ssm import inference as lgssm

    rng = np.random.default_rng(2)
    A, Q, C, R = random_system(rng, 4, 2)
    R = np.diag(np.diag(R))  # zeroing a row of C stands for a gap only where noises are independent
    g, y = linear_graph(A, Q, C, R), with_gaps(rng, rng.normal(size=(1000, 200, 2)), missing)
    data = {"y": xr.DataArray(y, dims=("series", "time", "y"))}

    def one(readings):
        seen = ~jax.numpy.isnan(readings)
        params = lgssm.make_lgssm_params(
            np.zeros(4), np.eye(4), A, Q, C * seen[..., None] if missing else C, R
        )
        found = lgssm.lgssm_smoother(params, jax.numpy.where(seen, readings, 0.0))
        return found.smoothed_means, found.smoothed_covariances

    mapped, held = jax.jit(jax.vmap(one)), jax.numpy.asarray(y)
    peers = {"dynamax": lambda: jax.block_until_ready(mapped(held))}
    return Contest(lambda: smoothed(g, data)[:2], peers, same_arrays)


def hidden_markov(states, length, best):
    from hmmlearn.hmm import GaussianHMM

    jax = jax64()
    from dynamax.hidden_markov_model import inference as hmm

    rng = np.random.default_rng(3)
    start, P = (
        np.full(states, 1 / states),
        0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.ones(states), states),
    )
    means, variances = 2.0 * np.arange(states), rng.uniform(0.5, 1.5, states)
    g = fg.Graph()
    s, y = g.discrete("s", states, over="time"), g.real("y", 1, over="time")
    g.add(
        Categorical(s.first, start),
        Categorical(s, fg.select(P, s.prev)),
        Normal(y, fg.select(means, s), fg.select(variances, s)),
    )
    data = {"y": fg.sample(g, sizes={"time": length}, seed=rng)["y"].values}
    peer = GaussianHMM(states, implementation="scaling")
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = (
        start,
        P,
        means[:, None],
        variances[:, None],
    )

    @jax.jit
    def jitted(readings):
        logs = jax.scipy.stats.norm.logpdf(readings, means, np.sqrt(variances))
        args = jax.numpy.asarray(start), jax.numpy.asarray(P), logs
        if best:
            return hmm.hmm_posterior_mode(*args)
        return hmm.hmm_two_filter_smoother(*args).smoothed_probs

    held = jax.numpy.asarray(data["y"])
    peers = {
        "dynamax": lambda: jitted(held).block_until_ready(),
        "hmmlearn": lambda: (peer.predict if best else peer.predict_proba)(data["y"]),
    }
    ours = (
        (lambda: fg.most_probable(g, data)["s"]) if best else (lambda: fg.infer(g, data)["s"].probs)
    )
    return Contest(ours, peers, lambda a, b: assert_allclose(a, b, atol=1e-6))


def left_to_right(states, length, job):
    """Each state leads to itself or one of the next two. The job is named as in hmmlearn."""
    from hmmlearn.hmm import GaussianHMM

    rng, eye = np.random.default_rng(5), np.eye(states)
    P = 0.8 * eye + 0.15 * np.eye(states, k=1) + 0.05 * np.eye(states, k=2)
    P, means = P / P.sum(1, keepdims=True), 2 * rng.normal(size=(states, 1))
    g = fg.Graph()
    s, y = g.discrete("s", states, over="time"), g.real("y", 1, over="time")
    g.add(
        Categorical(s.first, eye[0]),
        Categorical(s, fg.select(fg.Parameter("P", P), s.prev)),
        Normal(y, fg.select(means, s), 1.0),
    )
    data = {"y": fg.sample(g, sizes={"time": length}, seed=rng)["y"].values}

    def theirs():
        peer = GaussianHMM(states, n_iter=1, params="t", init_params="", implementation="scaling")
        peer.startprob_, peer.transmat_, peer.means_ = eye[0], P, means
        peer.covars_ = np.ones((states, 1))
        found = getattr(peer, job)(data["y"])
        return found.transmat_ if job == "fit" else found

    ours = {
        "predict_proba": lambda: fg.infer(g, data)["s"].probs,
        "predict": lambda: fg.most_probable(g, data)["s"],
        "fit": lambda: fg.fit(g, data, iterations=1, tol=0)["P"],
    }
    return Contest(ours[job], {"hmmlearn": theirs}, lambda a, b: assert_allclose(a, b, atol=1e-6))


def switching_problem():
    rng = np.random.default_rng(4)
    P, (A, Q, C, R) = 0.85 * np.eye(3) + 0.05, random_system(rng, 4, 2, (3,))
    g = fg.Graph()
    s, x, y = (
        g.discrete("s", 3, over="time"),
        g.real("x", 4, over="time"),
        g.real("y", 2, over="time"),
    )
    g.add(
        Categorical(s.first, np.full(3, 1 / 3)),
        Categorical(s, fg.select(P, s.prev)),
        Normal(x.first, 0.0, 1.0),
        Normal(x, fg.select(A, s) @ x.prev, fg.select(Q, s)),
        Normal(y, fg.select(C, s) @ x, fg.select(R, s)),
    )
    return g, fg.sample(g, sizes={"time": 2000}, seed=rng), (P, A, Q, C, R)


def switching_filter():
    jax = jax64()
    from dynamax.slds import inference as slds

    g, truth, system = switching_problem()
    P, A, Q, C, R = map(jax.numpy.asarray, system)
    zeros, data = jax.numpy.zeros, {"y": truth["y"].values}
    params = slds.ParamsSLDS(
        slds.DiscreteParamsSLDS(zeros(3) + 1 / 3, P, P),
        slds.LGParamsSLDS(
            zeros((3, 4)),
            zeros((3, 4, 4)) + np.eye(4),
            A,
            Q,
            zeros((3, 4)),
            zeros((3, 4, 1)),
            C,
            R,
            zeros((3, 2)),
            zeros((3, 2, 1)),
            initialized=True,
        ),
    )

    @jax.jit
    def jitted(readings):
        found = slds.rbpfilter_optimal(10, params, readings, jax.random.PRNGKey(0))
        found = found if isinstance(found, dict) else found._asdict()
        return (found["weights"][..., None] * found["means"]).sum(1)

    def no_less_accurate(ours, theirs):
        errors = [np.mean((np.asarray(mean) - truth["x"].values) ** 2) for mean in (ours, theirs)]
        assert errors[0] <= errors[1] < 2 * errors[0], errors

    held = jax.numpy.asarray(data["y"])
    peers = {"dynamax, 10 particles": lambda: jitted(held).block_until_ready()}
    return Contest(lambda: fg.infer(g, data, schedules.Filter())["x"].mean, peers, no_less_accurate)


def switching_smoother():
    g, truth, _ = switching_problem()
    data = {"y": truth["y"].values}

    def more_accurate(smoother, filtered):
        assert ((smoother - truth["x"]) ** 2).mean() < ((filtered - truth["x"]) ** 2).mean()

    peers = {"our own filter": lambda: fg.infer(g, data, schedules.Filter())["x"].mean}
    return Contest(lambda: fg.infer(g, data)["x"].mean, peers, more_accurate)


SETUP = """
import numpy as np
rng = np.random.default_rng(0)
A, C = 0.9 * np.linalg.qr(rng.normal(size=(4, 4)))[0], rng.normal(size=(2, 4))
y = rng.normal(size=(100, 2))
"""
OURS = """
import factorgraph as fg
from factorgraph.nodes import Normal
g = fg.Graph()
x, z = g.real("x", 4, over="time"), g.real("y", 2, over="time")
g.add(Normal(x.first, 0.0, 1.0), Normal(x, A @ x.prev, 1.0), Normal(z, C @ x, 1.0))
print(float(fg.infer(g, {"y": y})["x"].mean.values[0, 0]))
"""
THEIRS = """
from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
I = np.eye(4)
peer = KalmanSmoother(2, 4, 4, design=C, obs_cov=np.eye(2), transition=A, selection=I, state_cov=I)
peer.bind(y)
peer.initialize_known(np.zeros(4), I)
print(peer.smooth().smoothed_state[0, 0])
"""


def new_process():
    def run(script):
        with tempfile.TemporaryDirectory() as empty:
            env = {**os.environ, "FACTORGRAPH_CACHE": empty}
            env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
            return float(subprocess.check_output([sys.executable, "-c", SETUP + script], env=env))

    return Contest(lambda: run(OURS), {"statsmodels": lambda: run(THEIRS)}, assert_allclose)


GAPS = {"": 0.0, ", 10% missing": 0.1}
ROWS = [
    *(
        Row(
            f"Kalman smoother ({n}, {p}), T={length:,}{gaps}",
            target,
            functools.partial(kalman, n, p, length, share),
        )
        for n, p, length, target in (
            (4, 2, 100_000, 6),
            (16, 8, 10_000, 3),
            (64, 32, 2000, 2),
            (4, 2, 100, 3),
        )
        for gaps, share in GAPS.items()
    ),
    *(
        Row(
            f"ARMA({n}, 2) smoother, T=20,000{gaps}",
            2,
            functools.partial(kalman, n, 1, 20_000, share, arma_system),
        )
        for n in (3, 10)
        for gaps, share in GAPS.items()
    ),
    *(
        Row(
            f"Kalman smoother ({n}, {p}), T={length:,}, 10% missing{kind}",
            2,
            functools.partial(kalman, n, p, length, 0.1, make),
        )
        for n, p, length, kind, make in (
            (2, 100, 5000, ", independent noise", independent_sensors),
            (2, 100, 2000, "", random_system),
            (100, 10, 1000, "", random_system),
            (200, 10, 300, ", banded dynamics", banded_system),
        )
    ),
    Row("Season of 52, weekly CO2, flat start", 4, functools.partial(weekly_season, None)),
    Row("Season of 52, weekly CO2, with a prior", 4, functools.partial(weekly_season, 100.0)),
    *(
        Row(
            f"Batch of 1,000 smoothers, T=200{gaps}",
            8 if share else 2,
            functools.partial(batch, share),
        )
        for gaps, share in GAPS.items()
    ),
    *(
        Row(
            f"{job}, {states} states, T={length:,}",
            2,
            functools.partial(hidden_markov, states, length, best),
        )
        for job, best in (("HMM smoothing", False), ("Viterbi", True))
        for states, length in ((4, 10**6), (32, 10**5))
    ),
    *(
        Row(
            f"Left-to-right {name}, 500 states, T=3,000",
            2,
            functools.partial(left_to_right, 500, 3000, job),
        )
        for name, job in (
            ("HMM smoothing", "predict_proba"),
            ("Viterbi", "predict"),
            ("Baum-Welch iteration", "fit"),
        )
    ),
    Row("Switching filter, 3 modes, (4, 2), T=2,000", 15, switching_filter),
    Row("Switching smoother, the same", round(1 / 6, 2), switching_smoother),
    Row("New process, import to first answer, T=100", 1, new_process),
]
