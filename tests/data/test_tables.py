"""Tables of cases: inference for each row, learning a network from them, and interventions."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest

import factorgraph as fg
from factorgraph import schedules
from factorgraph.nodes import Categorical, Dirichlet, Normal, Table

STATES = {"rain": ["FALSE", "TRUE"], "hose": ["0", "1", "2"], "wet": ["no", "yes"]}
RAIN, HOSE = np.array([0.6, 0.4]), np.array([[0.2, 0.3, 0.5], [0.7, 0.2, 0.1]])
WET = np.array([[[1, 0], [0.5, 0.5], [0.2, 0.8]], [[0.3, 0.7], [0.2, 0.8], [0.1, 0.9]]])
TREE = schedules.JunctionTree()


def garden():
    g = fg.Graph()
    rain, hose, wet = (g.discrete(name, states) for name, states in STATES.items())
    g.add(Categorical(rain, RAIN), Categorical(hose, fg.select(HOSE, rain)))
    return g.add(Categorical(wet, fg.select(WET, rain, hose)))


def cases(n, gaps=0.0):
    draws = fg.sample(garden(), n=n, seed=0)
    frame = pd.DataFrame({name: x.values for name, x in draws.items()})
    return frame.mask(np.random.default_rng(0).random(frame.shape) < gaps)


def joint(row, tables=(RAIN, HOSE, WET)):
    """Return the weight of every state that agrees with a row."""
    weights = tables[0][:, None, None] * tables[1][..., None] * tables[2]
    for state in itertools.product(*(enumerate(x) for x in STATES.values())):
        index, labels = zip(*state, strict=True)
        if any(
            isinstance(row.get(k), str) and row[k] != x for k, x in zip(STATES, labels, strict=True)
        ):
            weights[index] = 0
    return weights


def test_each_row_is_a_problem_with_its_label():
    frame = cases(12, 0.4).set_axis(pd.Index(list("abcdefghijkl"), name="day"))
    post = fg.infer(garden(), frame)
    for day, row in frame.iterrows():
        weights = joint(row)
        assert np.allclose(post["hose"].probs.sel(day=day), weights.sum((0, 2)) / weights.sum())
        assert np.isclose(post.log_evidence.sel(day=day), np.log(weights.sum()))


def test_repeated_labels_categories_and_parsed_states_change_nothing():
    frame = cases(12, 0.3)
    parsed = pd.read_csv(io.StringIO(frame.to_csv(index=False)))
    assert parsed["hose"].dtype == float
    expected = fg.infer(garden(), frame).log_evidence.values
    for other in (parsed, frame.astype("category"), frame.set_axis([7] * 12)):
        assert np.allclose(fg.infer(garden(), other).log_evidence, expected)
    with pytest.raises(fg.UnknownNameError, match=r"'damp'.*index 2"):
        fg.infer(garden(), pd.DataFrame({"wet": ["no", None, "damp"]}))


@pytest.mark.parametrize(
    ("gaps", "hidden", "schedule"), [(0, [], None), (0.3, [], TREE), (0.1, ["hose"], TREE)]
)
def test_a_fit_ends_where_plain_em_by_enumeration_stays(gaps, hidden, schedule):
    frame = cases(60, gaps).drop(columns=hidden)
    if not hidden:
        frame.iloc[0] = ["FALSE", "0", "yes"]  # which the graph's own table rules out
    fit = fg.fit(garden(), frame, schedule, free="all", pseudocounts=1, tol=1e-12, compiled=False)
    tables = [fit[name].values for name in STATES]
    counts = sum((w := joint(row, tables)) / w.sum() for _, row in frame.iterrows())
    for table, own in zip(tables, (counts.sum((1, 2)), counts.sum(2), counts), strict=True):
        assert np.allclose(table, (own + 1) / (own + 1).sum(-1, keepdims=True), atol=1e-5)


def test_a_network_from_a_file_learns_as_pyagrum_does(tmp_path):
    gum = pytest.importorskip("pyagrum")
    fg.write(garden(), tmp_path / "garden.bif")
    frame, peer = cases(200), gum.loadBN(str(tmp_path / "garden.bif"))
    learner = gum.BNLearner(frame, peer)
    learner.useSmoothingPrior(1)
    learned = learner.learnParameters(peer.dag())
    fit = fg.fit(fg.read(tmp_path / "garden.bif"), frame, free=["wet"], pseudocounts=1)
    assert list(fit) == ["wet"]
    for rain, hose in itertools.product(STATES["rain"], STATES["hose"]):
        assert np.allclose(
            fit["wet"].sel(rain=rain, hose=hose), learned.cpt("wet")[{"rain": rain, "hose": hose}]
        )


def test_a_gaussian_network_learns_its_least_squares_line():
    g, rng = fg.Graph(), np.random.default_rng(0)
    a, b = g.real("a"), g.real("b")
    g.add(Normal(a, 0.0, cov=1.0), Normal(b, 1.0 * a + 0.0, cov=1.0))
    frame = pd.DataFrame(rng.normal(size=(30, 2)) @ [[1, 2], [0, 1]] + 3, columns=["a", "b"])
    fit = fg.fit(g, frame, free="all")
    assert np.allclose([fit["b.mean.0"], fit["b.mean.1"]], np.polyfit(frame.a, frame.b, 1))
    assert np.isclose(fit["a.cov"], frame.a.var(ddof=0))


def test_an_intervention_cuts_off_the_causes_and_survives_a_fit_and_a_file(tmp_path):
    g = garden()
    forced = g.do({"hose": "2"})
    post = fg.infer(forced)
    assert np.allclose(post["rain"].probs, RAIN) and np.allclose(
        post["wet"].probs, RAIN @ WET[:, 2]
    )
    assert np.allclose(fg.infer(g)["hose"].probs, RAIN @ HOSE)
    fg.save(forced, tmp_path / "forced.nc")
    fit = fg.fit(fg.load(tmp_path / "forced.nc"), cases(20)[["rain"]], free="all", pseudocounts=1)
    assert set(fit) == {"rain", "wet"}


def test_an_intervention_sets_a_real_chain_throughout_and_drops_what_only_it_read():
    g = fg.Graph()
    x, y, s = g.real("x", over="time"), g.real("y", over="time"), g.discrete("s", 2)
    g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, x.prev, cov=fg.Parameter("q", 1.0)))
    g.add(Normal(y, 2 * x, cov=1.0), Dirichlet(w := g.random("w")), Categorical(s, w))
    forced = g.do({"x": 3.0, s: 1})
    assert not forced.parameters and "w" not in forced
    assert np.allclose(fg.infer(forced, sizes={"time": 3})["y"].mean, 6)


def test_an_intervention_without_meaning_is_refused():
    g = fg.Graph()
    a, b, x, y = g.discrete("a", 2), g.discrete("b", 2), g.real("x"), g.real("y")
    g.add(Table([a, b], [[2, 1], [1, 2]]), Normal(x + y, 0.0, cov=1.0))
    for setting, cause in (({"a": 0}, "what causes"), ({"x": 0}, "which of"), ({"a": 5}, "state")):
        with pytest.raises(fg.FactorGraphError, match=cause):
            g.do(setting)


@pytest.mark.parametrize("schedule", [None, schedules.Loopy()])
def test_index_arrays_learn_in_one_step_what_enumeration_gives(schedule):
    rng = np.random.default_rng(0)
    item, worker = rng.permutation(np.repeat(np.arange(30), 3)), rng.integers(2, size=90)
    votes, start = rng.integers(2, size=90), np.array([[[0.7, 0.3], [0.2, 0.8]]] * 2)
    g = fg.Graph()
    truth = g.discrete("truth", 2, over="item")
    who, said = g.discrete("who", 2, over="vote"), g.discrete("said", 2, over="vote")
    confusion = fg.select(fg.Parameter("confusion", start), who, truth.at(item))
    g.add(Categorical(truth, [0.5, 0.5]), Categorical(said, confusion))
    options = {"iterations": 1, "tol": 0, "accelerate": False, "compiled": False}
    fit = fg.fit(g, {"said": votes, "who": worker}, schedule, **options)
    belief, counts = np.ones((30, 2)), np.zeros((2, 2, 2))
    np.multiply.at(belief, item, start[worker, :, votes])
    np.add.at(counts, (worker, slice(None), votes), (belief / belief.sum(1, keepdims=True))[item])
    assert np.allclose(fit["confusion"], counts / counts.sum(-1, keepdims=True))


@pytest.mark.parametrize("schedule", [TREE, schedules.Loopy(damping=0.0)])
def test_groups_picked_by_an_index_array_learn_their_variance_components(schedule):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(12), 4))
    data = 2 * rng.normal(size=12)[group] + rng.normal(size=48)
    g = fg.Graph()
    effect, y = g.real("effect", over="group"), g.real("y", over="case")
    g.add(Normal(effect, 0.0, cov=fg.Parameter("between", 1.0)))
    g.add(Normal(y, effect.at(group), cov=fg.Parameter("within", 1.0)))
    fit = fg.fit(g, {"y": data}, schedule, compiled=False)
    means = np.bincount(group, data) / 4
    within = ((data - means[group]) ** 2).sum() / 36
    expected = [within, np.mean(means**2) - within / 4]
    assert np.allclose([fit["within"], fit["between"]], expected, rtol=1e-3)
