"""Data as people have them give the clean result."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph.nodes import Categorical, Normal

g = fg.Graph()
s, x = g.discrete("s", ["low", "high"], over="time"), g.real("x", 1, over="time")
y = g.real("y", ["left", "right"], over="time")
g.add(
    Categorical(s, [0.3, 0.7]),
    Normal(x.first, 0, 1),
    Normal(x, x.prev, 1),
    Normal(y, np.array([[1.0], [2.0]]) @ x, fg.select([1, 4], s)),
)
Y = np.array([[1, 2], [np.nan, 4], [np.nan, np.nan], [7, 9]])
S = ["low", "high", None, "low"]
FRAME = pd.DataFrame(Y, columns=["left", "right"])
FROZEN = Y.copy()
FROZEN.flags.writeable = False


def answer(**data):
    post = fg.infer(g, {"y": Y, "s": S, **data}, compiled=False)
    return [*post["x"].values[:, 0], post.log_evidence]


@pytest.mark.parametrize(
    "readings",
    [
        [[1, 2], [None, 4], [None, None], [7, 9]],
        [(1, 2), (np.nan, 4), None, (7, 9)],
        Y.astype("float32"),
        Y.astype(">f8"),
        np.ma.masked_equal([[1, 2], [-9, 4], [-9, -9], [7, 9]], -9),
        FROZEN,
        np.asfortranarray(Y),
        np.repeat(Y, 2, 0)[::2],
        FRAME,
        FRAME[["right", "left"]],
        FRAME.astype("Int64"),
        FRAME.astype("Float32"),
        FRAME.astype("category"),
        FRAME.set_index(pd.date_range("2021-03-27", periods=4, tz="Europe/London")),
        pd.DataFrame(Y),
        {"right": Y[:, 1], "left": Y[:, 0]},
        xr.Dataset({"right": ("time", Y[:, 1]), "left": ("time", Y[:, 0])}),
        [[1, 2], [None, 4], np.nan, [7, 9]],
        xr.DataArray(Y),
        xr.DataArray(Y.T[::-1], {"y": ["right", "left"]}, ("y", "time")),
        xr.DataArray(Y[:, ::-1], {"channel": ["right", "left"]}, ("time", "channel")),
    ],
    ids=lambda readings: type(readings).__name__,
)
def test_forms_of_real_data(readings):
    assert_allclose(answer(y=readings), answer())


@pytest.mark.parametrize(
    "states",
    [
        ["low", "high", np.nan, "low"],
        np.array(S, object),
        np.ma.masked_equal(["low", "high", "?", "low"], "?"),
        pd.Series(S, dtype="string"),
        pd.Series(S, dtype="category"),
        pd.Categorical(S, categories=["high", "low"]),
        pd.DataFrame({"s": S}),
        xr.DataArray(np.array(S, object), dims="time"),
    ],
    ids=lambda states: type(states).__name__,
)
def test_forms_of_discrete_data(states):
    assert_allclose(answer(s=states), answer())


def test_a_frame_or_dataset_holds_a_variable_a_column():
    frame = pd.DataFrame(
        {"x": [0.0, 1, None, 2], "s": S}, index=pd.period_range("2001", periods=4, freq="Y")
    )
    plain = fg.infer(g, {"x": frame.x.values, "s": S}, compiled=False)["y"].mean
    for data in (frame, frame.rename_axis("time").to_xarray()):
        found = fg.infer(g, data, compiled=False)["y"].mean
        assert_allclose(found, plain)
        assert found.indexes["time"].equals(frame.index)
        assert list(found.y.values) == ["left", "right"]


def test_one_sample_and_a_channel_that_is_all_missing():
    post = fg.infer(g, {"y": pd.DataFrame({"left": [3.0], "right": [None]}), "s": ["low"]})
    assert_allclose([post["x"].mean.item(), post["x"].var.item()], [1.5, 0.5])


def test_labelled_results_do_not_share_their_coordinates():
    first, second = (fg.infer(g, {"y": Y}, compiled=False)["x"].mean for _ in range(2))
    second.time.attrs["units"] = "days"
    assert not first.time.attrs
    assert first.identical(xr.DataArray(first.values, {"time": range(4), "x": [0]}, name="mean"))


def test_a_dataset_has_nan_for_what_is_flat_whatever_the_names():
    loose = fg.Graph()
    loose.add(Normal(loose.real("mean", 2)[0], 3, 4))
    found = fg.infer(loose, compiled=False).to_dataset()
    assert_allclose(found["mean_mean"], [3, np.nan])
    assert_allclose(found["mean_cov"], [[4, np.nan], [np.nan, np.nan]])
