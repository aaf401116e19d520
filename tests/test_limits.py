"""What cannot fit is refused before anything is allocated, and the limit is the process's own."""

import subprocess
import sys
import tracemalloc

import numpy as np
import platformdirs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from saveable import mixture, walk

import factorgraph as fg
from factorgraph import memory, schedules
from factorgraph.engine.native import cache
from factorgraph.nodes import Categorical, Normal


def chain(lag=1):
    g = fg.Graph()
    s, x, y = g.discrete("s", 3, "time"), g.real("x", 1, "time"), g.real("y", 1, "time")
    return g.add(
        Categorical(s, [0.6, 0.3, 0.1]),
        Normal(x.first, 0.0, cov=1.0),
        Normal(x, x.lag(lag), cov=fg.select([0.1, 1.0, 9.0], s)),
        Normal(y, x, cov=1.0),
    )


SHORT, WALK, CHAIN = {"y": np.ones(60)}, walk(), chain()
CALLS = {
    "merge": lambda n: fg.infer(CHAIN, SHORT, schedules.Filter(schedules.Merge(n))),
    "prune": lambda n: fg.infer(CHAIN, SHORT, schedules.Filter(schedules.Prune(n))),
    "lag": lambda n: fg.stream(chain(n)).update({"y": 1.0}),
    "variable": lambda n: fg.Graph().real("wide", n**2),
    "range": lambda n: fg.infer(WALK, {"y": range(n**2)}),
    "forecast": lambda n: fg.infer(WALK, sizes={"time": 2}, compiled=False).forecast(n**2),
    "sweeps": lambda n: fg.infer(mixture("n"), sizes={"n": n**2}),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@settings(max_examples=3)
@given(n=st.integers(10**6, 10**7))
def test_a_huge_count_is_refused_before_allocating(call, n):
    tracemalloc.start()
    try:
        with pytest.raises(fg.TooLargeError, match="would need"):
            call(n)
        assert tracemalloc.get_traced_memory()[1] < memory.TRIVIAL
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("g", "schedule"), [(WALK, None), (CHAIN, schedules.Particles(5)), (mixture("time"), None)]
)
def test_a_refused_prediction_leaves_the_stream_as_it_was(g, schedule, monkeypatch):
    monkeypatch.setattr(memory, "TRIVIAL", 0)
    monkeypatch.setattr(memory, "limit", lambda: 10**6)
    live, twin = fg.stream(g, schedule=schedule), fg.stream(g, schedule=schedule)
    for reading in (1.0, 2.0):
        with pytest.raises(fg.TooLargeError, match="prediction of 2,000 steps"):
            live.predict(2000)
        assert live.update({"y": reading}).log_evidence == twin.update({"y": reading}).log_evidence


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/jobs/mine", {"jobs/mine/memory.max": "max", "jobs/memory.max": "6000"}),
        ("0::/not/shown", {"memory.max": "6000"}),
        (
            "3:cpu:/other\n2:memory:/mine\n0::/",
            {"memory/mine/memory.limit_in_bytes": "6000", "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
)
def test_the_limit_follows_the_control_groups(membership, files, tmp_path, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert memory.limit() == 3000


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
@pytest.mark.parametrize(("kind", "used"), [("AS", "vms"), ("DATA", "data")])
def test_the_limit_follows_ulimit(kind, used):
    script = f"""
import psutil, resource
from factorgraph import memory
most = psutil.Process().memory_info().{used} + 2**29
resource.setrlimit(resource.RLIMIT_{kind}, (most, most))
assert 2**27 < memory.limit() < 1.1 * 2**28
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_code_is_compiled_where_no_cache_can_be_written(monkeypatch):
    def homeless(_):
        raise RuntimeError("could not determine the home directory")

    monkeypatch.delenv("FACTORGRAPH_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_dir", homeless)
    assert cache.fetch("key", lambda: b"code") == b"code"
    script = """
from numba.core import caching
def refuse(self): raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
import factorgraph.schedules.junction.kernel
"""
    subprocess.run([sys.executable, "-c", script], check=True)
