"""The kernel cache, threads and interruption."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from factorgraph.engine.control import steady
from factorgraph.engine.native import cache
from factorgraph.engine.native.lowering import Lowering
from factorgraph.engine.program import Edge, Program, Scan, Send
from factorgraph.engine.recording import Recording
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import wire

SCRIPT = """
import sys
from factorgraph.engine.program import *
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec
x = Edge("x", Spec(), fill=0.0)
runner = Runner(Program([Scan("time", [Send("add", lambda x: {rule}, [x], x)])]))
workspace = runner.workspace(dict(time=10))
runner.run(workspace, compiled=True)
print(workspace[x], "factorgraph.engine.native.lowering" in sys.modules)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FACTORGRAPH_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def launch(rule="x + 1"):
    return subprocess.Popen(
        [sys.executable, "-c", SCRIPT.format(rule=rule)], stdout=subprocess.PIPE, text=True
    )


def outcome(process):
    total, compiled = process.communicate()[0].split()
    return float(total), compiled == "True"


def test_a_kernel_is_compiled_once_even_by_two_processes_and_again_when_its_rule_changes(folder):
    assert [outcome(process)[0] for process in [launch(), launch()]] == [10, 10]
    assert outcome(launch()) == (10, False)
    assert outcome(launch("x + 2")) == (20, False)  # a user's numbers are the kernel's data
    assert outcome(launch("x - 2")) == (-20, True)
    assert folder.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.with_stem("other").read_bytes()),
        lambda path: path.chmod(0o666),
    ],
    ids=["truncated", "empty", "swapped", "writable by others"],
)
def test_an_entry_that_cannot_be_trusted_is_built_again(folder, harm):
    cache.fetch("other", lambda: b"other code")
    cache.fetch("key", lambda: b"old code")
    harm(folder / "key.kernel")
    assert cache.fetch("key", lambda: b"new code") == b"new code"
    assert cache.fetch("key", lambda: b"unused") == b"new code"


def test_a_cache_that_cannot_be_written_costs_only_the_build(folder):
    folder.write_text("a file, where the folder should be")
    assert cache.fetch("key", lambda: b"code") == b"code"


def test_the_cache_drops_what_was_used_longest_ago(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    for age, key in enumerate("ab"):
        cache.fetch(key, lambda: bytes(1000))
        os.utime(folder / f"{key}.kernel", (age, age))
    cache.fetch("a", bytes)
    cache.fetch("c", lambda: bytes(1000))
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c"]


def test_ctrl_c_stops_a_run_that_would_take_hours(request):
    x = Edge("x", Spec(), fill=0.0)
    runner = Runner(Program([Scan("time", [Send("add", lambda x: x + 1, [x], x)])]))
    workspace, _ = runner.workspace({"time": 10**13}), runner.kernel()
    # A process that was started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        runner.run(workspace)
    assert 0 < workspace[x] < 10**13


def test_threads_share_out_independent_iterations_and_their_sums(monkeypatch):
    monkeypatch.setenv("FACTORGRAPH_THREADS", "3")
    data, out = Edge("data", Spec(), ("batch",)), Edge("out", Spec(), ("batch",))
    scratch, total = Edge("scratch", Spec()), Edge("total", Spec(), fill=1.0)
    body = [
        Send("reset", lambda y: y, [data], scratch),
        Scan("time", [Send("grow", lambda x: x + 1, [scratch], scratch)]),
        Send("keep", lambda x: x, [scratch], out),
        Send("sum", lambda x: x, [scratch], total, add=True),
    ]
    runner, y = Runner(Program([Scan("batch", body)]), independent="batch"), np.arange(100.0)
    workspace = runner.workspace({"batch": 100, "time": 10_000}, {data: y})
    runner.run(workspace)
    assert (workspace[out] == y + 10_000).all()
    assert workspace[total] == 1 + (y + 10_000).sum()


def test_a_value_that_creeps_by_less_than_its_slack_each_step_has_not_settled():
    x, last = Edge("x", Spec(), fill=0.0), Edge("last", Spec())
    body = [
        Send("creep", lambda x: x + 0.1, [x], x),
        wire("use", lambda x: 2 * steady(x, lambda: 1.0), [x], last),
    ]
    runner = Runner(Program([Scan("time", body)]))
    workspace = runner.workspace({"time": 10_000})
    runner.run(workspace, compiled=True)
    assert workspace[last] == pytest.approx(2000, abs=4)


def test_a_kernel_that_is_cut_into_sections_agrees_with_numpy(folder, monkeypatch):
    monkeypatch.setenv("FACTORGRAPH_THREADS", "3")
    scale, x = Edge("scale", Spec((3,)), fill=0.5), Edge("x", Spec((3, 3)), fill=1.0)

    def churn(x, scale):
        for i in range(150):  # the test and the powers are hoisted out of the loops
            x = np.where(scale > i % 2, x.T * scale, 1 - x) + scale ** (i % 3) + x[::-1] / 9
            x = x / (1 + abs(x).max())
        return x

    loops = [Scan("time", [Send("churn", churn, [x, scale], x)], reverse=way) for way in (0, 1)]
    runner = Runner(Program(loops))
    builder = Lowering(Recording(runner.program), 4).builder
    assert any(each.section for each in builder.subroutines.values())
    plain, compiled = runner.workspace({"time": 2}), runner.workspace({"time": 2})
    runner.run(plain, compiled=False), runner.run(compiled, compiled=True)
    np.testing.assert_allclose(compiled[x], plain[x], rtol=1e-12)
