"""Whole jobs: build the graph, fit it, and find standard errors and a forecast."""

import warnings

import numpy as np
from contest import Contest, Row

import factorgraph as fg
from factorgraph import Parameter
from factorgraph.nodes import Categorical, Normal, Poisson, Stationary


def job(g, data, steps):
    """Return the log evidence, the standard errors end to end, and the forecast of y."""
    fit = fg.fit(g, data)
    errors = np.concatenate([np.ravel(each) for each in fit.stderr.values()])
    ahead = fg.infer(g, data, parameters=fit).forecast(steps)["y"].mean if steps else None
    return fit.log_evidence, errors, ahead


def peers_job(model, steps):
    with warnings.catch_warnings(action="ignore"):
        found = model.fit(disp=0)
        return found.llf, found.bse, found.get_forecast(steps).predicted_mean if steps else None


def agreeing(offset=0.0):
    """Our maximum is at least the peer's, whose evidence is ours less an offset."""

    def agree(ours, theirs):
        assert -1e-3 < ours[0] - offset - theirs[0] < 1, (ours[0] - offset, theirs[0])
        if ours[2] is not None:
            np.testing.assert_allclose(
                np.ravel(ours[2]), theirs[2], atol=0.01 * abs(theirs[2]).max()
            )

    return agree


def nile():
    import statsmodels.api as sm

    flow = sm.datasets.nile.load_pandas().data.volume.to_numpy()

    def ours():
        g = fg.Graph()
        x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
        g.add(Normal(x, x.prev, cov=Parameter("Q", 1.0)), Normal(y, x, cov=Parameter("R", 1.0)))
        return job(g, {"y": flow}, 10)

    def theirs():
        return peers_job(sm.tsa.UnobservedComponents(flow, "llevel"), 10)

    return Contest(ours, {"statsmodels": theirs}, agreeing(-0.008))


def sunspots():
    import statsmodels.api as sm

    spots = sm.datasets.sunspots.load_pandas().data.SUNACTIVITY.to_numpy()
    spots = spots - spots.mean()

    def ours():
        g = fg.Graph()
        x, y = g.real("x", 2, over="time"), g.real("y", 1, over="time")
        ar, ma = Parameter("ar", [0.0, 0.0]), Parameter("ma", 0.0)
        A = [[ar[0], ar[1]], [1.0, 0.0]]
        g.add(
            Normal(x, fg.array(A) @ x.prev, cov=[Parameter("variance", spots.var()), 0.0]),
            Stationary(x),
            Normal(y, x[0] + ma * x[1], cov=0.0),
        )
        return job(g, {"y": spots}, 10)

    def theirs():
        return peers_job(sm.tsa.SARIMAX(spots, order=(2, 0, 1)), 10)

    return Contest(ours, {"statsmodels": theirs}, agreeing())


def regimes():
    import statsmodels.api as sm

    growth = 100 * np.diff(np.log(sm.datasets.macrodata.load_pandas().data.realgdp.to_numpy()))

    def ours():
        g = fg.Graph()
        s, y = g.discrete("s", 2, over="time"), g.real("y", 1, over="time")
        mean, variance = Parameter("mean", [0.0, 1.0]), Parameter("variance", [1.0, 0.5])
        g.add(
            Categorical(s, fg.select(Parameter("P", [[0.9, 0.1], [0.1, 0.9]]), s.prev)),
            Stationary(s),
            Normal(y, fg.select(mean, s), cov=fg.select(variance, s)),
        )
        return job(g, {"y": growth}, 0)

    def theirs():
        return peers_job(sm.tsa.MarkovRegression(growth, 2, switching_variance=True), 0)

    return Contest(ours, {"statsmodels": theirs}, agreeing())


def monthly_co2():
    import statsmodels.api as sm

    return sm.datasets.co2.load_pandas().data.co2.resample("MS").mean().to_numpy()


def co2_job(readings):
    """A local linear trend and a season of twelve months: 13 states, with a flat start."""
    A, C = np.eye(13, k=-1), np.eye(13)[:1] + np.eye(13)[2]
    A[:3], A[2, 2:] = 0.0, -1.0
    A[:2, :2] = [[1, 1], [0, 1]]
    g = fg.Graph()
    x, y = g.real("x", 13, over="time"), g.real("y", 1, over="time")
    Q = Parameter("Q", [0.1] * 3 + [0.0] * 10)
    g.add(Normal(x, A @ x.prev, cov=Q), Normal(y, C @ x, cov=Parameter("R", 0.1)))
    return job(g, {"y": readings}, 24)


def co2_peer(readings):
    import statsmodels.api as sm

    return peers_job(sm.tsa.UnobservedComponents(readings, "lltrend", seasonal=12), 24)


def co2():
    readings = monthly_co2()

    def agree(ours, theirs):  # the peer leaves out the first 13 steps' evidence
        np.testing.assert_allclose(np.ravel(ours[2]), theirs[2], atol=0.05)

    return Contest(lambda: co2_job(readings), {"statsmodels": lambda: co2_peer(readings)}, agree)


def poisson_hmm():
    from hmmlearn.hmm import PoissonHMM

    rng = np.random.default_rng(0)
    rates, states = rng.uniform(1, 10, (3, 10)), np.cumsum(rng.random(5000) < 0.05) % 3
    counts = rng.poisson(rates[states])
    p0, P = np.full(3, 1 / 3), 0.7 * np.eye(3) + 0.1
    start = counts.mean(0) * rng.uniform(0.7, 1.3, (3, 10))

    def ours():
        g = fg.Graph()
        s, y = g.discrete("s", 3, over="time"), g.real("y", 10, over="time")
        g.add(
            Categorical(s.first, Parameter("p0", p0)),
            Categorical(s, fg.select(Parameter("P", P), s.prev)),
            Poisson(y, fg.select(Parameter("log_rate", np.log(start)), s)),
        )
        return np.exp(fg.fit(g, {"y": counts})["log_rate"])

    def theirs():
        model = PoissonHMM(3, n_iter=100, init_params="", implementation="scaling")
        model.startprob_, model.transmat_, model.lambdas_ = p0, P, start
        return model.fit(counts).lambdas_

    return Contest(ours, {"hmmlearn": theirs}, lambda a, b: np.testing.assert_allclose(a, b, 1e-3))


def poisson_lds():
    """No peer does this job. The yardstick is the same fit by Gaussian readings of root counts."""
    rng = np.random.default_rng(0)
    A = 0.97 * np.array([[np.cos(0.2), -np.sin(0.2)], [np.sin(0.2), np.cos(0.2)]])
    x = np.zeros((500, 2))
    for t in range(500):
        x[t] = A @ x[t - 1] + 0.2 * rng.normal(size=2)
    counts = rng.poisson(np.exp(x @ (0.5 * rng.normal(size=(2, 20))) + 0.5))
    loadings = 0.1 * rng.normal(size=(20, 2))

    def fitted(reading, data):
        g = fg.Graph()
        x, y = g.real("x", 2, over="time"), g.real("y", 20, over="time")
        g.add(
            Normal(x.first, 0.0, cov=1.0),
            Normal(x, Parameter("A", 0.9 * np.eye(2)) @ x.prev, cov=0.1),
            reading(y, Parameter("C", loadings) @ x + Parameter("d", np.zeros(20))),
        )
        fit = fg.fit(g, {"y": data})
        assert fit.converged
        return np.sort_complex(np.linalg.eigvals(fit["A"]))

    def gaussian():
        return fitted(lambda y, mean: Normal(y, mean, cov=0.25), np.sqrt(counts + 3 / 8))

    def agree(ours, theirs):
        np.testing.assert_allclose(
            [ours, theirs], [np.sort_complex(np.linalg.eigvals(A))] * 2, atol=0.05
        )

    return Contest(lambda: fitted(Poisson, counts), {"Gaussian readings": gaussian}, agree)


ROWS = [
    Row("Whole job: Nile local level", 1, nile),
    Row("Whole job: sunspots ARMA(2, 1)", 2, sunspots),
    Row("Whole job: two-regime GDP growth", 3, regimes),
    Row("Whole job: trend and season on monthly CO2", 4, co2),
    Row("Whole job: Poisson HMM, 3 states, 10 outputs, T=5,000", 2, poisson_hmm),
    Row("Whole job: Poisson linear dynamical system, 20 outputs, T=500", None, poisson_lds),
]
