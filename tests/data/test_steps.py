"""Dated rows stand at their own steps, and forecasts continue the calendar."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import models, schedules
from factorgraph.nodes import Nonlinear, Normal

N = 30
DAY = pd.Timedelta(days=1)


def dates(start, freq, **options):
    return pd.date_range(start, periods=N, freq=freq, **options)


#: A step, and times that follow it.
CALENDARS = {
    "days": ("1D", dates("2023-02-20", "D")),
    "local days": ("D", dates("2023-03-05 07:00", "D", tz="Europe/Oslo")),
    "days by the sun": (DAY, dates("2023-10-10", "D", tz="UTC").tz_convert("Europe/Oslo")),
    "hours": ("h", dates("2023-10-28 12:00", "h", tz="Europe/Oslo")),
    "local shifts": ("4h", dates("2023-03-24", "4h").tz_localize("Europe/Oslo")),
    "business days": ("B", dates("2023-01-04 16:30", "B")),
    "weeks": ("W", dates("2023-01-04", "W-WED")),
    "mid-month": ("MS", dates("2021-11-01", "MS") + 19 * DAY),
    "the 30th": (
        "MS",
        pd.Index([pd.Timestamp(2021, 3, 30) + pd.DateOffset(months=k) for k in range(N)]),
    ),
    "month ends": ("ME", dates("2021-11-30", "ME")),
    "business month ends": ("BME", dates("2021-11-30", "BME")),
    "half months": ("SMS", dates("2021-11-15", "SMS")),
    "mid-quarter": ("QS", dates("2011-02-01", "QS-FEB") + 9 * DAY),
    "years": ("YS", dates("1990-07-01", "YS-JUL")),
    "periods": ("Q", pd.period_range("1999Q3", periods=N, freq="Q")),
    "durations": ("250ms", pd.timedelta_range("3s", periods=N, freq="250ms")),
    "whole years": (1, pd.Index(np.arange(1871, 1871 + N))),
    "seconds": (0.1, pd.Index(7 + 0.1 * np.arange(N))),
}


def walk(step=None, Q=1.0, **options):
    return models.linear_gaussian(1.0, Q, 1.0, 0.5, cov=2.0, step=step, **options)


def infer(g, data):
    return fg.infer(g, data, compiled=False)


def dense(rows, y, length):
    """The means of `walk` at every step, given readings at some."""
    K = 2.0 + np.minimum.outer(np.arange(length), np.arange(length))
    return K[:, rows] @ np.linalg.solve(K[np.ix_(rows, rows)] + 0.5 * np.eye(len(rows)), y)


def assert_times(result, wanted):
    found = result.indexes["time"]
    assert np.allclose(found, wanted) if wanted.dtype == float else list(found) == list(wanted)


@pytest.mark.parametrize("name", CALENDARS)
@given(st.integers(0, 10**6))
@settings(max_examples=2)
def test_absent_rows_are_missing_readings(name, seed):
    (step, times), rng = CALENDARS[name], np.random.default_rng(seed)
    rows = np.unique([0, 1, 2, *rng.choice(np.arange(5, 24), 12), 24])
    log = pd.Series(rng.normal(size=len(rows)), times[rows])
    ahead = (post := infer(walk(step), {"y": log})).forecast(5)
    assert_allclose(post["x"].mean[:, 0], dense(rows, log, 25))
    assert_times(post["x"].mean, times[:25])
    assert_times(ahead["x"].mean, times[25:])
    by_row = infer(walk("row"), {"y": log})["x"].mean[:, 0]
    assert_allclose(by_row, dense(np.arange(len(rows)), log, len(rows)))
    with pytest.raises(fg.DataError, match=r"step=.*step='row'"):
        infer(walk(), {"y": log})


@pytest.mark.parametrize("name", CALENDARS)
def test_regular_times_need_no_step_and_a_forecast_continues_them(name):
    times, y = pd.Index(list(CALENDARS[name][1])), np.sin(np.arange(24))
    post = infer(walk(), {"y": pd.Series(y, times[:24])})
    ahead = post.forecast(6, {"y": pd.Series([3.0, 1.0], times[[25, 28]])})["x"].mean
    assert_times(ahead, times[24:])
    assert_allclose(ahead[:, 0], dense([*range(24), 25, 28], [*y, 3, 1], N)[24:])
    for wrong in (times[[3]], times[[23]], times[[29]]):
        with pytest.raises(fg.DataError, match=r"none of the forecast's|does not follow"):
            post.forecast(1, {"y": pd.Series([3.0], wrong)})


@pytest.mark.parametrize("step", [None, "1min"])
def test_jitter_is_no_gap(step):
    rng, times = np.random.default_rng(0), dates("2024-05-05", "min")
    stamps = [times + pd.to_timedelta(rng.uniform(-6, 6, N), "s") for _ in range(2)]
    rows = np.delete(np.arange(24), [5, 6] if step else [])
    y = pd.Series(rng.normal(size=len(rows)), stamps[0][rows])
    u = pd.Series(0.0, stamps[bool(step)][:24])
    post = infer(walk(step, B=1.0), {"y": y, "u": u})
    assert_allclose(post["x"].mean[:, 0], dense(rows, y, 24))
    ahead = post.forecast(6, {"u": np.zeros(6)})["x"].mean.indexes["time"]
    assert abs(ahead - times[24:]).max() < pd.Timedelta("4s")
    assert_times(post.forecast(6, {"u": pd.Series(0.0, stamps[1][24:])})["x"].mean, stamps[1][24:])


LOG = pd.Series([1.0, 2.0, 0.0, 4.0], dates("2024-01-01", "D")[[0, 1, 2, 6]])
WEEK = dates("2024-01-01", "D")[:7]


def test_other_data_and_coefficients_meet_the_steps(tmp_path):
    wanted = dense([0, 1, 2, 6], LOG, 7)
    fg.save(walk("1D", Q=xr.DataArray(np.ones(7), {"time": WEEK}), B=1.0), tmp_path / "g.nc")
    g = fg.load(tmp_path / "g.nc")
    for u in (np.zeros(7), pd.Series(np.zeros(7)), pd.Series(0.0, WEEK)):
        assert_allclose(infer(g, {"y": LOG, "u": u})["x"].mean[:, 0], wanted)
    text = LOG.set_axis(LOG.index.strftime("%Y-%m-%d"))
    assert_allclose(infer(walk("1D"), {"y": text, "x": [None] * 4})["x"].mean[:, 0], wanted)
    batch = xr.DataArray([LOG, 2 * LOG], {"time": LOG.index}, ("run", "time"))
    for y in (batch, batch.chunk(run=1)):
        assert_allclose(infer(walk("1D"), {"y": y})["x"].mean[..., 0], [wanted, 2 * wanted])
    fit = fg.fit(
        walk("1D", fg.Parameter("Q", 1.0)), {"y": LOG}, iterations=1, tol=0, compiled=False
    )
    assert infer(fit.graph, {"y": LOG}).log_evidence == pytest.approx(fit.log_evidence)
    assert fg.sample(fit.graph, {"y": LOG}, seed=0)["x"].sizes["time"] == 7


@pytest.mark.parametrize(
    ("graph", "data", "message"),
    [
        (lambda: walk("1D", B=1.0), {"y": LOG, "u": LOG}, "missing at .*2024-01-04"),
        (lambda: walk("1D", B=1.0), {"y": LOG, "u": np.zeros(5)}, "no dates"),
        (lambda: walk("1D", LOG.rename_axis("time") + 1), {"y": LOG}, "no entry for 2024-01-04"),
        (lambda: walk(B=1.0), {"y": LOG, "u": LOG}, "uneven"),
        (lambda: walk(), {"y": LOG.set_axis(LOG.index.strftime("%d.%m.%Y"))}, "uneven"),
        (lambda: walk("2D"), {"y": LOG}, "not a whole number of steps"),
        (lambda: walk("B"), {"y": LOG}, "not a whole number of steps"),
        (lambda: walk(1), {"y": LOG}, "the times are dates"),
        (lambda: walk("1D"), {"y": LOG.set_axis([*"abcd"])}, "neither dates nor numbers"),
        (lambda: walk("1ns"), {"y": LOG}, "would need"),
        (lambda: walk(0), {}, "step= takes"),
        (lambda: walk("daily"), {}, "step= takes"),
    ],
)
def test_what_cannot_be_placed_is_refused(graph, data, message):
    with pytest.raises(fg.FactorGraphError, match=message):
        infer(graph(), data)


def test_gaps_pass_where_they_cannot_mislead():
    gaps = np.diff([-1, 0, 1, 2, 6]).astype(float)
    post = infer(walk(Q=xr.DataArray(gaps, dims="time")), {"y": LOG})
    assert_allclose(post["x"].mean[:, 0], dense([0, 1, 2, 6], LOG, 7)[[0, 1, 2, 6]])
    still, timed = fg.Graph(), fg.Graph()
    still.add(Normal(still.real("y", over="time"), still.real("level"), 1.0))
    assert_allclose(infer(still, {"y": LOG})["level"].mean, LOG.mean())
    y, dt = timed.real("y", over="time"), timed.input("dt", over="time")
    infer(timed.add(Nonlinear(y, np.add, y.prev, dt, cov=1.0)), {"y": LOG, "dt": 24 * gaps})
    with pytest.raises(fg.DataError, match="uneven"):
        models.subspace_id(LOG)


def test_a_file_from_before_steps_keeps_its_rows_and_its_positions():
    from saveable import KEPT

    kept = fg.load(KEPT.parent / "gaps-and-labels-format-1.nc")
    assert kept["graph"].step == "row"
    assert_allclose(infer(kept["graph"], kept["data"])["x"].mean, kept["mean"])


@pytest.mark.parametrize(
    "as_row",
    [
        lambda t: LOG.to_frame("y").loc[t],
        lambda t: {"y": xr.DataArray(LOG, dims="time").sel(time=t)},
    ],
)
@pytest.mark.parametrize("how", [None, schedules.Online(), schedules.Particles(2, seed=0)])
def test_a_stream_follows_the_dates_of_its_rows(as_row, how, tmp_path):
    live, strict = (fg.stream(walk(step), 0, how, compiled=False) for step in ("1D", None))
    for t in LOG.index[:3]:
        live.update(as_row(t)), strict.update(as_row(t))
    fg.save(live, tmp_path / "live.nc")
    beliefs = (live := fg.load(tmp_path / "live.nc")).update(as_row(LOG.index[3]))
    assert_allclose(beliefs["x"].mean, dense([0, 1, 2, 6], LOG, 7)[-1])
    ahead = live.predict(3, {"y": pd.Series([9.0], [WEEK[-1] + 3 * DAY])})["x"].mean
    assert_allclose(ahead[-1], dense([0, 1, 2, 6, 9], [*LOG, 9], 10)[-1])
    for stream, time in ((strict, 2), (live, 6)):
        with pytest.raises(fg.DataError, match="does not continue"):
            stream.update(as_row(LOG.index[3]))
        assert stream.time == time


def test_a_stream_does_not_take_a_gap_as_long_as_the_weekend_for_one_business_day():
    live, strict = (fg.stream(walk(step), compiled=False) for step in ("B", None))
    for day in pd.bdate_range("2024-01-01", "2024-01-08"):
        live.update({"y": 1.0}, time=day), strict.update({"y": 1.0}, time=day)
    thursday = pd.Timestamp("2024-01-11")
    assert live.update({"y": 1.0}, time=thursday).time == 8
    with pytest.raises(fg.DataError, match="does not continue"):
        strict.update({"y": 1.0}, time=thursday)
