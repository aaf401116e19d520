"""Every mistake gets an error that names the user's variable."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Dirichlet, Normal, Table


def graph():
    g = fg.Graph()
    s, x = (
        g.discrete("mode", ["grip", "slip"], over="time"),
        g.real("state", ["pos", "vel"], over="time"),
    )
    u, y = g.input("push", 1, over="time"), g.real("meter", 1, over="time")
    return g.add(
        Categorical(s, [0.5, 0.5]),
        Normal(x.first, 0, 1),
        Normal(x, x.prev + np.ones((2, 1)) @ u.prev, fg.Parameter("Q", np.eye(2))),
        Normal(y, x["pos"], fg.select([1, 2], s)),
    )


FACTORS = {
    "state.*3 columns|state.*2 columns": lambda s, x: Normal(x, np.eye(3) @ x.prev, 1),
    "state.*mean has 3": lambda s, x: Normal(x, np.zeros(3), 1),
    "state.*shape \\(3, 3\\)": lambda s, x: Normal(x, 0, np.eye(3)),
    "state.*not symmetric": lambda s, x: Normal(x, 0, [[1, 0], [0.5, 1]]),
    "state.*not positive semidefinite": lambda s, x: Normal(x, 0, [[1e-8, 2], [2, 1e8]]),
    "state.*negative": lambda s, x: Normal(x, 0, -1),
    "state.*infinity": lambda s, x: Normal(x, 0, np.inf),
    "state.*NaN": lambda s, x: Normal(x, [0, np.nan], 1),
    "state.*selectors have \\(2,\\)": lambda s, x: Normal(x, 0, fg.select([1, 2, 3], s)),
    "mode.*sum to 0.9": lambda s, x: Categorical(s, [0.5, 0.4]),
    "mode.*row \\[1\\]": lambda s, x: Categorical(s, fg.select([[1, 0], [1, 1]], s.prev)),
    "mode.*fg.select": lambda s, x: Categorical(s, np.eye(2)),
    "mode selects its own.*prev": lambda s, x: Categorical(s, fg.select(np.eye(2), s)),
    "power of state.*Nonlinear": lambda s, x: Normal(x, x.prev**2, 1),
    "state.prev as the covariance of state": lambda s, x: Normal(x, 0, 2 * x.prev),
    "mode.*negative": lambda s, x: Table([s], [1, -1]),
    "mode is discrete": lambda s, x: Normal(x, 2 * s, 1),
    "state is not one": lambda s, x: Categorical(x, [1.0]),
    "'speed' in 'state'.*'vel'": lambda s, x: Normal(x["speed"], 0, 1),
    "product of state": lambda s, x: Normal(x, x.prev * x.prev, 1),
    "state.at.time=5. lies ahead": lambda s, x: Normal(x, x.at(time=5), 1),
    "another graph": lambda s, x: Normal(x, graph()["state"].prev, 1),
    "named 'Q'": lambda s, x: Normal(x, 0, fg.Parameter("Q", 1.0)),
}


@pytest.mark.parametrize("message", FACTORS)
def test_a_bad_factor_is_refused_and_the_graph_stays_as_it_was(message):
    g = graph()
    with pytest.raises(fg.FactorGraphError, match=message):
        g.add(Normal(g["state"], 0, 1), FACTORS[message](g["mode"], g["state"]))
    assert len(g.factors) == 4


DATA = {
    "'metre'.*Did you mean 'meter'": {"metre": [1, 2, 3]},
    "'meter' have shape \\(3, 2\\)": {"meter": np.zeros((3, 2))},
    "'meter' has 4 entries.*'push' has 3": {"meter": np.zeros(4)},
    "'meter' are infinite at index 1": {"meter": [0, np.inf, 0]},
    "'meter' hold 'n/a' at index 2": {"meter": [0, 1, "n/a"]},
    "'meter' must be real": {"meter": np.ones(3) * 1j},
    "state 'skid' in 'mode'.*index 1": {"mode": ["grip", "skid", None]},
    "state 0 in 'mode'": {"mode": [0, 1, 1]},
    "'push' is missing at index 1": {"push": [0, None, 0]},
    "input 'push'": {"push": None, "meter": [1, 2]},
    "'state' differ in length": {"state": [[1, 2], [1], [1, 2]]},
    "'state' are labelled": {"state": pd.DataFrame(np.zeros((3, 2)), columns=["pos", "speed"])},
    "'meter' are not in increasing order": {"meter": pd.Series([1, 2, 3], [2, 1, 3])},
    "'meter' has the label .*1.* twice": {"meter": pd.Series([1, 2, 3], [1, 1, 3])},
    "'meter' and 'push' have different labels": {
        "push": pd.Series([0, 0, 0]),
        "meter": pd.Series([1, 2, 3], [1, 2, 3]),
    },
    "'meter'.*without 'time'": {"meter": xr.DataArray([1, 2, 3], dims="date")},
    "times of 'meter' are not in": {"meter": pd.Series(1.0, ["2020-03", "2020-02", "2020-01"])},
    "times of 'meter' is missing": {"meter": pd.Series(1.0, [0, np.nan, 2])},
    "state.'vel'. and state.'pos'. have different labels": {
        "state": {"pos": pd.Series([0, 0, 0]), "vel": pd.Series([1, 2, 3], [1, 2, 3])}
    },
    "'push' has no entries": {"push": []},
}


@pytest.mark.parametrize("message", DATA)
def test_bad_data_are_refused(message):
    with pytest.raises(fg.FactorGraphError, match=message):
        fg.infer(graph(), {"push": np.zeros(3), **DATA[message]})


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("parameter 'R'", {"parameters": {"R": 1}}),
        ("Q.*shape", {"parameters": {"Q": np.eye(3)}}),
        ("state.*negative", {"parameters": {"Q": -np.eye(2)}}),
        ("dimension 'times'", {"sizes": {"times": 3}}),
        ("sizes= maps", {"sizes": 3}),
        ("not a schedule", {"schedule": schedules.Filter}),
    ],
)
def test_bad_options_are_refused(message, options):
    with pytest.raises(fg.FactorGraphError, match=message):
        fg.infer(graph(), {"push": np.zeros(3)}, **options)


def test_a_belief_about_an_input_or_a_step_beyond_the_series_is_refused():
    g = graph()
    post = fg.infer(g, {"push": np.ones(3)}, compiled=False)
    with pytest.raises(fg.GraphError, match="push is an input"):
        post.joint("state", "push")
    with pytest.raises(fg.GraphError, match=r"no state.at\(time=3\)"):
        post.joint(g["state"].at(time=3))
    with pytest.raises(fg.TooLargeError, match="Draw fewer"):
        post.sample(10**10)


def test_random_parameters_are_refused_with_a_route_that_works():
    g = fg.Graph()
    p, s = g.random("p"), g.discrete("s", 2)
    g.add(Dirichlet(p, [1, 1]), Categorical(s, p))
    with pytest.raises(fg.ScheduleError, match=r"'p'.*fg\.infer.*fg\.Parameter"):
        fg.most_probable(g)


def test_a_series_too_long_for_memory_is_refused_before_allocating():
    g = fg.Graph()
    x = g.real("x", 50, over="time")
    g.add(Normal(x.first, 0, 1), Normal(x, x.prev, 1))
    with pytest.raises(fg.TooLargeError, match=r"GB.*fg\.stream"):
        fg.infer(g, sizes={"time": 10**9})


def test_too_many_coupled_chains_are_refused_with_an_alternative():
    g = fg.Graph()
    for i in range(45):
        s = g.discrete(f"s{i}", 2, over="time")
        g.add(Table([s.prev, s], np.eye(2) + 1), Table([s, g[f"s{i // 2}"].prev], np.eye(2) + 1))
    with pytest.raises(fg.TooLargeError, match="Loopy"):
        fg.infer(g, sizes={"time": 100})


def test_an_unstable_unobserved_state_that_overflows_is_an_error_not_a_nan():
    g = fg.Graph()
    x = g.real("runaway", 1, over="time")
    g.add(Normal(x.first, 1, 1), Normal(x, 30 * x.prev, 1))
    for length in (150, 300):
        with pytest.raises(fg.DataError, match=r"runaway.*overflow"):
            fg.infer(g, sizes={"time": length})
