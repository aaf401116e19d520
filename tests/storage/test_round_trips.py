"""Whatever is saved comes back the same, and goes on the same."""

import datetime
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from oracle import random_data, random_model
from saveable import KEPT, KINDS, READINGS, TARGET, bent, dated, fed, mixture, sag, walk

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.storage import catalogue, names


@pytest.fixture
def again(tmp_path):
    def saved_and_loaded(value, own=()):
        fg.save(value, tmp_path / "file.nc", own=own)
        return fg.load(tmp_path / "file.nc", own=own)

    return saved_and_loaded


@pytest.mark.parametrize("path", sorted(KEPT.glob("*/*.nc")), ids=lambda path: path.stem)
def test_a_file_from_an_earlier_version_gives_the_same_answers_and_saves_again(path, again):
    kept, (_, ask) = fg.load(path, own=[sag]), KINDS[path.stem]
    twin = again(kept["value"], [sag])
    for value in (kept["value"], twin):
        assert_allclose(np.asarray(ask(value)), kept["answer"], rtol=1e-7, atol=1e-10)


def test_a_file_of_every_kind_is_kept():
    assert {path.stem for path in KEPT.glob("*/*.nc")} == set(KINDS)


@pytest.mark.parametrize(
    "kind", ["fit", "online-stream", "particle-stream", "controller", "mosaic"]
)
def test_a_loaded_object_goes_on_as_the_original(kind, again):
    make, ask = KINDS[kind]
    original = make()
    assert_allclose(np.asarray(ask(again(original, [sag]))), np.asarray(ask(original)), rtol=1e-12)


def test_a_plan_that_was_given_data_comes_back_with_them(again):
    g = fg.Graph()
    x, u, wind = g.real("x", over="time"), g.input("u", over="time"), g.input("wind", over="time")
    g.add(nodes.Normal(x, x.prev + u.prev + wind.prev, cov=0.1), nodes.Cost(x), nodes.Cost(u))
    policy = again(fg.plan(g, u, 2, {"x": 1.0}, data={"wind": [2.0, 0.0]}))
    assert_allclose(policy.action, -1.5)


def test_a_diagnosis_and_a_comparison_come_back_with_their_steps(again):
    data = {"y": [0.0, 0.2, 40.0, 0.1]}
    run = fg.start(walk(), data)
    for found in (fg.compare(walk(), data, schedules.Filter()), run.diagnose()):
        loaded = again(found)
        assert repr(loaded) == repr(found)
    assert loaded[0].position == {"time": 2}
    assert repr(loaded[0].step) == repr(found[0].step)
    xr.testing.assert_identical(loaded[0].step.message, found[0].step.message)
    with pytest.raises(fg.ScheduleError, match="from a file"):
        run.goto(loaded[0])


def test_a_stream_resumes_bit_for_bit_on_either_side_of_its_compile(again):
    g = fg.Graph()
    x, y = g.real("x", 2, over="time"), g.real("y", 1, over="time")
    Q = fg.Parameter("Q", 0.1)
    g.add(nodes.Normal(x, [[1, 1], [0, 0.9]] @ x.prev, cov=Q), nodes.Normal(y, x[0], cov=1.0))
    readings, live, twins = np.random.default_rng(0).normal(size=40), fg.stream(g, lag=2), []
    for t, reading in enumerate(readings):
        if t in (0, 1, 20, 33, 38):
            twins.append(again(live))
        expected = live.update({"y": reading}, {"Q": 2.0} if t in (0, 19) else None)
        for twin in twins:
            found = twin.update({"y": reading}, {"Q": 2.0} if t in (0, 19) else None)
            assert_array_equal(found["x"].mean_where_proper, expected["x"].mean_where_proper)
    assert {twin.log_evidence for twin in twins} == {live.log_evidence}


def test_a_batch_of_streams_resumes_with_its_labels(again):
    reading = xr.DataArray([0.5, 2.0], {"trial": ["a", "b"]})
    live = fg.stream(walk(), schedule=schedules.Filter(schedules.Prune(2)), compiled=False)
    fed(live, [reading] * 4)
    twin = again(live)
    found, expected = (each.update({"y": reading[::-1]}) for each in (twin, live))
    xr.testing.assert_identical(found.to_dataset(), expected.to_dataset())
    xr.testing.assert_identical(again(found).to_dataset(), expected.to_dataset())


@pytest.mark.parametrize("seed", range(3))
def test_random_graphs_give_identical_beliefs(seed, again):
    rng = np.random.default_rng(seed)
    model = random_model(rng, reals=1, discretes=seed)
    g, data = model.template(), random_data(rng, model, 3)
    found, expected = (fg.infer(each, data, compiled=False) for each in (again(g), g))
    xr.testing.assert_identical(found.to_dataset(), expected.to_dataset())


def every_node():
    g = fg.Graph()
    x, w = g.real("x", ["a", "b"], over="time"), g.real("w", 1, over="site")
    s, bit = g.discrete("s", [("l", 1), ("r", 2)], over="time"), g.discrete("bit", 2, over="site")
    r, u = [g.random(f"r{i}") for i in range(7)], g.input("u", 1, over="time")
    timed = xr.DataArray(np.ones((3, 2)), {"time": [3, 5, 7]}, ("time", "other"))
    return g.add(
        nodes.Normal(
            x["b"],
            fg.array(timed) @ x.lag(2) + 2 * u.first,
            cov=fg.select([fg.Parameter("Q", 1.0), 2.0], s),
        ),
        nodes.Table([bit.at([0, 1]), bit.at([1, 2])], np.arange(8.0).reshape(2, 2, 2)),
        nodes.Categorical(s, fg.select([[0.3, 0.7], [0.1, 0.9]], s.prev)),
        nodes.Sticky(s, 0.1),
        nodes.SoftmaxGate(s, x, np.eye(2)),
        nodes.GaussianGate(s, x, np.eye(2), np.stack([np.eye(2)] * 2), points=5),
        nodes.Nonlinear(x, sag, x.prev, cov=0.1, method="linearise", iterations=2, angles=["b"]),
        nodes.Angular(w, 0.3, cov=0.1, period=360.0),
        nodes.SDE(z := g.real("z", over="time"), u.prev - z.prev, diffusion=2.0),
        nodes.SDE(v := g.real("v", 2, over="time"), sag, v.prev[::-1], dt=0.1, tol=1e-4),
        nodes.Probit(bit, w),
        nodes.Poisson(g.real("k", over="site"), w),
        nodes.Binomial(g.real("m", over="site"), w, 4),
        nodes.StudentT(g.real("t", over="site"), w, 1.0, 4),
        nodes.GreaterThan(w.at(0), w.at(1)),
        nodes.Parity([bit.at(0), bit.at(1)], odd=True),
        nodes.Cost(x.last - [1, 2], weight=[1.0, 3.0]),
        nodes.Constraint(x, upper=[1.0, np.inf], probability=0.9),
        nodes.Constraint([u], function=sum, lower=fg.select([0.0, -np.inf], s)),
        nodes.Cost([s], [0.0, 1.0]),
        nodes.CostLikelihood(x - [1, 2], weight=[1.0, 0.0]),
        nodes.Cost([u], function=sum),
        nodes.Dirichlet(r[0], [1.0, 2.0]),
        nodes.PointWeights(r[1]),
        nodes.Gamma(r[2], 1.0, 2.0),
        nodes.Wishart(r[3], 3.0, np.eye(2)),
        nodes.NormalGamma(r[4], 0.0, 1.0, 2.0, 3.0),
        nodes.NormalWishart(r[5], 0.0, 1.0, 3.0, 1.0),
        nodes.MatrixNormalWishart(r[6], 0.0, 1.0, 3.0, 1.0),
        nodes.Regression(x, r[6], on=[x.prev, 1.0]),
        nodes.NormalPrecision(x, x.prev, r[3]),
    )


def test_every_node_comes_back_with_its_numbers_and_options(again):
    mosaics = [fg.models.Mosaic(TARGET, 0.01, 9.0, system=each) for each in ("beam", "bayes")]
    graphs = [every_node(), *(mosaic.graph for mosaic in mosaics)]
    before = [factor for g in graphs for factor in g.factors]
    after = [factor for g in again(graphs, [sag, sum]) for factor in g.factors]
    for old, new in zip(before, after, strict=True):
        assert (type(new), str(new.ports)) == (type(old), str(old.ports))
        np.testing.assert_equal(vars(new) | {"ports": 0}, vars(old) | {"ports": 0})
        for theirs, ours in zip(old.coefficients, new.coefficients, strict=True):
            assert ours.values.dims == theirs.values.dims
            assert_array_equal(ours.values.array, theirs.values.array)
            np.testing.assert_equal(
                *({d: list(x) for d, x in c.values.coords.items()} for c in (ours, theirs))
            )
    # `Stationary` is saved as the factors that it stands for, which its own tests read back.
    public = [getattr(nodes, name) for name in nodes.__all__ if name not in ("Node", "Stationary")]
    untried = [cls for cls in public if isinstance(cls, type) and issubclass(cls, fg.Factor)]
    assert [cls for cls in untried if not any(isinstance(f, cls) for f in before)] == []


def test_every_schedule_comes_back_equal(again):
    needs = {
        "Merge": (3,),
        "Distinct": (3,),
        "Prune": (3, 0.1),
        "Written": (sag,),
        "Edited": (schedules.Exact(), sag),
    }
    classes = [getattr(schedules, name) for name in schedules.__all__ if name != "Schedule"]
    kinds = (schedules.Schedule, schedules.KeepAll.__base__)
    every = [
        cls(*needs.get(cls.__name__, ()))
        for cls in classes
        if isinstance(cls, type) and issubclass(cls, kinds)
    ]
    every.append(schedules.ForwardBackward(schedules.KeepLast(2, early=True), "kim"))
    assert again(every, [sag]) == every


def test_a_posterior_keeps_its_beliefs_and_finds_the_rest_again(again, tmp_path):
    post = dated()
    loaded = again(post)
    xr.testing.assert_identical(loaded.to_dataset(), post.to_dataset())
    assert loaded["x"].mean.indexes["time"].freq == "D"
    assert np.asarray(loaded["x"])[:, 0] == pytest.approx([0.104150, 0.444934, 2.598841], abs=1e-6)
    assert (loaded.exact, loaded.log_evidence) == (True, pytest.approx(-5.953298))
    forecast = post.forecast(2)
    xr.testing.assert_allclose(loaded.forecast(2)["x"].cov, forecast["x"].cov)
    with xr.open_dataset(tmp_path / "file.nc") as plain:
        assert_array_equal(plain["s_probs"].sel(s="wild"), post["s"].probs.sel(s="wild"))
    ahead = again(forecast)
    xr.testing.assert_identical(ahead["y"].mean, forecast["y"].mean)
    with pytest.raises(fg.ScheduleError, match="own belief"):
        ahead.joint("x", "s")


def test_other_results_come_back(again):
    learned = fg.infer(mixture("n"), {"y": READINGS}, schedules.Variational(3, 0), compiled=False)
    best, flat = fg.most_probable(walk(), {"y": READINGS}), fg.Graph()
    flat.add(nodes.Normal(flat.real("a") - flat.real("b"), 2.0, cov=1.0))
    policy = fg.plan(bent(), "u", 3)
    found = again([learned, best, fg.infer(flat), policy], [sag])
    xr.testing.assert_identical(found[0]["parts"].to_dataset(), learned["parts"].to_dataset())
    xr.testing.assert_identical(found[0].free_energy, learned.free_energy)
    xr.testing.assert_allclose(found[0]["parts"].predictive(), learned["parts"].predictive())
    xr.testing.assert_identical(found[1]["s"], best["s"])
    with pytest.raises(fg.ImproperError):
        _ = found[2]["a"].mean
    xr.testing.assert_identical(found[3].gain, policy.gain)


@pytest.mark.parametrize(
    "labels",
    [
        pd.period_range("2020-01", periods=2, freq="M"),
        pd.date_range(
            "2020", periods=2, freq="h", tz=datetime.timezone(datetime.timedelta(hours=9))
        ),
        pd.to_timedelta([1, 2], "s"),
        pd.Index([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]),
        pd.Index(["a/b", "\N{SNOWMAN}\0"]),
        pd.Index([(1, "a"), None], tupleize_cols=False),
        pd.Index([True, False]),
    ],
)
def test_labels_of_any_kind_survive(labels, again):
    array = xr.DataArray(
        [[1.0, np.nan], [-np.inf, 2]], {"k": labels}, ("k", "a/b"), attrs={"n": None}
    )
    for value in (array, array.isel({"a/b": 0}).to_dataset(name="x <- y")):
        xr.testing.assert_identical(again(value), value)
    pd.testing.assert_frame_equal(again(frame := pd.DataFrame({"y": [1, 2]}, labels)), frame)


def test_what_was_shared_is_shared_and_generators_go_on(again):
    rng, g = np.random.default_rng(3), walk()
    rng.normal(size=3)
    found = again({"a": rng, "b": rng, "graph": g, "x": g["x"].prev, (1, 2): np.float32(0.1)})
    assert found["a"] is found["b"]
    assert found["x"].variable is found["graph"]["x"]
    assert found[1, 2] == np.float32(0.1)
    assert (found["a"].normal(), found["a"].spawn(1)[0].normal()) == (
        rng.normal(),
        rng.spawn(1)[0].normal(),
    )


class Laplace(nodes.Node):
    def log_density(self, y, x, scale):
        return -abs(y - x) / scale - np.log(2 * scale)


@dataclass(frozen=True)
class Gentle(schedules.Filter):
    note: str = ""


def test_a_users_own_code_is_asked_for_by_name(tmp_path):
    g, path = fg.Graph(), tmp_path / "own.nc"
    x, y, z = g.real("x"), g.real("y"), g.real("z")
    double = lambda x: 2 * x  # noqa: E731
    g.add(nodes.Normal(x, 0.0, cov=1.0), Laplace(y, x, 0.5), nodes.Nonlinear(z, double, x, cov=1.0))
    fg.save([g, Gentle(note="hello")], path, own={"double": double})
    with pytest.raises(fg.FileError, match="'double', 'Gentle'"):
        fg.load(path, own=[Laplace])
    with pytest.raises(fg.FileError, match="was a class"):
        fg.load(path, own={"Laplace": double, "double": double, "Gentle": Gentle})
    loaded, schedule = fg.load(path, own={"Laplace": Laplace, "double": double, "Gentle": Gentle})
    assert schedule == Gentle(note="hello")
    found, expected = (fg.infer(each, {"y": 1.0}, schedule, compiled=False) for each in (loaded, g))
    xr.testing.assert_identical(found.to_dataset(), expected.to_dataset())


def test_every_stored_name_leads_to_a_class_that_is_stored_under_it():
    for name in names.STORED:
        assert catalogue.stored_name(catalogue.find(name)) == name
