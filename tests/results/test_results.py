"""A result is the user's own: it shares nothing, and leaves the user's names alone."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import labels, models
from factorgraph.nodes import Categorical, Normal
from factorgraph.results.beliefs import pointwise

WALK = models.linear_gaussian(0.9 * np.eye(2), 1.0, np.eye(2), 1.0, cov=1.0, names=["a", "b"])
WAYS = [
    lambda x: x,
    lambda x: x.copy(deep=False),
    lambda x: x + 1,
    lambda x: x.to_dataset(),
    lambda x: pickle.loads(pickle.dumps(x)),
]


def results(data):
    post, live = fg.infer(WALK, data, compiled=False), fg.stream(WALK, compiled=False)
    streamed = [live.update({"y": [1.0, 2.0]})["x"].mean for _ in range(3)]
    others = [post["x"].mean, post["x"].cov, post["y"].var, post.forecast(1)["x"].mean]
    return [*streamed, *others, post.to_dataset()["x_mean"], post.sample(seed=0)["x"]]


@given(st.integers(0, 8), st.sampled_from(WAYS), st.booleans())
@settings(max_examples=12)
def test_changing_one_result_changes_no_other(which, way, dated):
    index = pd.date_range("2020-01-01", periods=3, name="day") if dated else None
    frame = pd.DataFrame(np.ones((3, 2)), index)
    wanted = [each.copy(deep=True) for each in results({"y": frame})]
    found = results({"y": frame})
    if found[which].values.flags.writeable:
        found[which].values[...] = -1
    changed = way(found.pop(which))
    for dim in changed.dims:
        changed.indexes[dim].name = "renamed"
        changed[dim].attrs["units"] = "furlongs"
    rest = wanted[:which] + wanted[which + 1 :]
    for result, same in zip([*found, *results({"y": frame})], rest + wanted, strict=True):
        xr.testing.assert_identical(result, same)
        assert [index.name for index in result.indexes.values()] == list(result.dims)
    assert frame.index.name == ("day" if dated else None)


def test_an_xarray_that_is_laid_out_otherwise_gets_its_public_constructors(monkeypatch):
    wanted = results({"y": np.ones((3, 2))})
    assert labels._makers().array.__qualname__.startswith("_direct")
    monkeypatch.setattr(xr.Variable, "__slots__", (*xr.Variable.__slots__, "_added"))
    monkeypatch.setattr(labels, "_makers", labels._makers.__wrapped__)
    assert labels._makers().array.__qualname__.startswith("_public")
    for result, same in zip(results({"y": np.ones((3, 2))}), wanted, strict=True):
        xr.testing.assert_identical(result, same)


@pytest.mark.parametrize("name", ["step", "sample", "joint", "x_", "mean", "x_mean"])
@pytest.mark.parametrize("role", ["variable", "batch"])
def test_a_name_of_the_users_never_clashes_with_the_toolkits(name, role, tmp_path):
    g = fg.Graph()
    s = g.discrete(name if role == "variable" else "s", ["lo", "mid", "hi"], "time")
    x, y = g.real("x", ["a", "b"], "time"), g.real("y", 2, "time")
    g.add(Categorical(s, [0.2, 0.3, 0.5]), Normal(x, fg.select([0, 0, 0], s), 1), Normal(y, x, 1))
    data = {"y": np.ones((2, 2))}
    if role == "batch":
        data = {"y": xr.DataArray(np.ones((3, 2, 2)), {name: [7, 8, 9]}, (name, "time", "y"))}
    post = fg.infer(g, data, compiled=False)
    fg.save(post, tmp_path / "post.nc")
    for whole in (post.to_dataset(), fg.load(tmp_path / "post.nc").to_dataset()):
        assert list(whole.indexes[name]) == ([7, 8, 9] if role == "batch" else list(s.labels))
        assert_allclose(whole["x_mean_" if name == "x_mean" else "x_mean"], 0.5)
        assert_allclose(whole["x_cov"].values[..., 0, :, :].sum((-2, -1)), 1.0)
    assert_allclose(post.joint(s, x, y).mean[..., :2], 0.5)
    assert post.sample(4, seed=0)["x"].shape[0] == 4
    trace = fg.start(g, data).trace()
    assert trace["edge"].dims == ("step_" if name == "step" else "step",)


def test_a_belief_at_one_step_is_cut_even_if_the_whole_has_been_read():
    belief = fg.infer(WALK, {"y": np.arange(6.0).reshape(3, 2)}, compiled=False)["x"]
    whole = belief.mean
    assert_allclose(pointwise(belief, {"time": 1}).mean, whole[1])
