"""Tables keep each number under its own labels, whatever the message's shape."""

import numpy as np
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from factorgraph.plots.parts import parts_of
from factorgraph.plots.tables import sheets

SHAPES = st.lists(st.integers(2, 5), min_size=2, max_size=4)


def table_message(weights):
    dims = list("abcd"[: weights.ndim])
    parts = {"probs": (dims, weights / weights.sum()), "log_weight": (dims, np.log(weights))}
    return xr.Dataset(parts)


@settings(max_examples=25)
@given(SHAPES, st.integers(0, 3), st.integers(0, 99))
def test_a_conditional_table_reads_as_written_whichever_axis_is_the_child(shape, child, seed):
    child, weights = child % len(shape), np.random.default_rng(seed).uniform(0.1, 1, shape)
    weights /= weights.sum(child, keepdims=True)
    first, *_ = sheets(parts_of(table_message(weights)))
    assert first.title.startswith(f"P({'abcd'[child]} | ")
    assert_allclose(first.values, np.moveaxis(weights, child, -1).reshape(-1, shape[child]))


@settings(max_examples=25)
@given(SHAPES, st.integers(2, 40), st.integers(0, 99))
def test_a_table_that_is_cut_keeps_its_heaviest_rows_and_says_so(shape, most, seed):
    weights = np.random.default_rng(seed).uniform(2, 9, shape)
    (sheet,) = sheets(parts_of(table_message(weights)), most)
    kept = list(sheet.chosen or range(weights.size))
    assert_allclose(sheet.values[:, 0], weights.ravel()[kept])
    assert_allclose(np.sort(sheet.values[:, 0]), np.sort(weights.ravel())[-len(kept) :])
    assert bool(sheet.note) == (len(kept) < weights.size)
