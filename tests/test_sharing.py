"""Equal graphs share bindings and kernels, and nothing that differs is taken for equal."""

import gc
import os
import shutil
import subprocess
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import factorgraph as fg
from factorgraph import skeleton
from factorgraph.data.problem import Problem
from factorgraph.engine import linalg
from factorgraph.engine.catalogue import Listing
from factorgraph.engine.digests import digest
from factorgraph.engine.recording import Recording
from factorgraph.messages import elimination
from factorgraph.nodes import Categorical, Nonlinear, Normal

Y = np.random.default_rng(0).normal(size=12)


def level(a=0.9, q=1.0, r=1.0, name="x", labels=1, node=Normal):
    g = fg.Graph()
    x, y = g.real(name, labels, over="time"), g.real("y", 1, over="time")
    return g.add(Normal(x.first, 0.0, 1.0), node(x, a * x.prev, q), Normal(y, x, r))


def evidence(a=0.9, q=1.0, r=1.0):
    mean, variance, total = 0.0, 1.0, 0.0
    for y in Y:
        spread = variance + r
        total -= (np.log(2 * np.pi * spread) + (y - mean) ** 2 / spread) / 2
        mean, variance = (
            a * (mean + variance / spread * (y - mean)),
            a * a * variance * r / spread + q,
        )
    return total


def found(g, **options):
    return fg.infer(g, {"y": Y}, compiled=True, **options).log_evidence


def skeleton_of(g):
    return skeleton.shared(Problem.read(g, {"y": Y})).template


@settings(max_examples=15)
@given(a=st.sampled_from([0.0, 1.0, -0.7]), q=st.floats(0.1, 9), r=st.floats(0.1, 9))
def test_graphs_of_one_structure_share_a_skeleton_and_keep_their_own_numbers(a, q, r):
    assert skeleton_of(level(a, q, r)) is skeleton_of(level())
    assert_allclose(found(level(a, q, r)), evidence(a, q, r))
    g = level(a, fg.Parameter("q", 5.0), r)
    assert_allclose([found(g, parameters={"q": q}), found(g)], [evidence(a, x, r) for x in (q, 5)])


def traces(call):
    calls = []
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code is Recording.__init__.__code__))
    try:
        call()
    finally:
        sys.setprofile(None)
    return any(calls)


def test_an_equal_program_is_not_traced_again_but_one_with_a_new_function_is():
    def stream(g):
        return fg.stream(g, compiled=True).update({"y": 1.0})

    found(level()), stream(level())
    assert not traces(lambda: (found(level(0.5)), stream(level(0.5))))
    g = level(node=lambda x, mean, q: Nonlinear(x, lambda x: x, mean, cov=q))
    assert Listing(fg.bind(g, {"y": Y}).program).read() is None
    assert traces(lambda: found(g))


def moved_by(function, q=1.0):
    return level(q=q, node=lambda x, _, q: Nonlinear(x, function, x.prev, cov=q))


def scaled(a):
    return lambda v: a * v


def test_equal_functions_are_traced_once_and_each_graph_keeps_its_own():
    arrays = [np.array([0.3]) for _ in range(3)]
    first, second, third = (moved_by(scaled(a), q) for a, q in zip(arrays, (1, 2, 3), strict=True))
    assert_allclose(found(first), evidence(0.3))
    assert not traces(lambda: assert_allclose(found(second), evidence(0.3, 2)))
    arrays[0][:] = 0.7  # what the shared binding has been reading
    assert_allclose([found(second), found(third)], [evidence(0.3, 2), evidence(0.3, 3)])
    assert_allclose(fg.infer(second, {"y": Y}, compiled=False).log_evidence, evidence(0.3, 2))
    arrays[1][:] = 0.5
    assert_allclose([found(first), found(second)], [evidence(0.7), evidence(0.5, 2)])


def test_gradients_of_equal_functions_are_traced_once_and_never_tried_on_blanks():
    def move(v, a):
        if np.isnan(a):
            raise ValueError
        return a * v

    def slope(a):
        g = level(node=lambda x, _, q: Nonlinear(x, move, x.prev, fg.Parameter("a", a), cov=q))
        gradient = fg.infer(g, {"y": Y}, compiled=True).gradient["a"]
        assert_allclose(gradient, (evidence(a + 1e-6) - evidence(a - 1e-6)) / 2e-6, rtol=1e-6)

    slope(0.3)
    assert not traces(lambda: slope(0.6))


def test_equal_graphs_find_their_own_most_probable_states():
    def path(means):
        g = fg.Graph()
        s, y = g.discrete("s", 2, over="time"), g.real("y", 1, over="time")
        g.add(Categorical(s, [0.5, 0.5]), Normal(y, fg.select(means, s), 1.0))
        return fg.most_probable(g, {"y": Y}, fg.schedules.ForwardBackward(), compiled=False)["s"]

    assert (path([[-1.0], [1.0]]) == (Y > 0)).all()
    assert (path([[1.0], [-1.0]]) == (Y < 0)).all()


def test_functions_that_reach_different_things_share_no_skeleton(monkeypatch):
    def logging(log):
        return lambda v: log.append(0) or v

    def flagging(flags):
        return lambda v: flags.get("seen", 1.0) * v

    def calling(function):
        return lambda v: function(v)

    pairs = [(logging([]), logging([])), (flagging({}), flagging({})), (scaled(1), scaled(2))]
    pairs += [(calling(np.sin), calling(np.cos)), (calling(scaled(1)), calling(scaled(2)))]
    for one, other in [*pairs, (np.sin, np.cos), (calling(np.flip), calling(np.squeeze))]:
        assert skeleton_of(moved_by(one)) is skeleton_of(moved_by(one))
        assert skeleton_of(moved_by(one)) is not skeleton_of(moved_by(other))
    for share in (0.5, 0.25):
        monkeypatch.setitem(globals(), "SHARE", share)
        assert_allclose(found(moved_by(lambda v: SHARE * v)), evidence(share))


def test_a_short_run_takes_a_kernel_that_is_at_hand():
    def compiles(compiled):
        problem = Problem.read(level(), {"y": Y})
        binding = fg.schedules.ForwardBackward().bind(problem)
        return binding.runner.run(binding.load(problem), compiled)

    assert compiles(True)
    assert compiles(None)


def test_a_few_short_runs_on_new_graphs_do_not_compile_but_many_do():
    def compiles():
        problem = skeleton.shared(Problem.read(level(name="short"), {"y": Y[:6]}))
        binding = fg.schedules.ForwardBackward().bind(problem)
        binding.run(problem)
        return binding.runner.compiled

    verdicts = [compiles() for _ in range(20)]
    assert not any(verdicts[:8])
    assert verdicts[-1]


@pytest.mark.parametrize("labels", [["a"], ["b"], [1], [True], [1.0], [pd.Timestamp(0)]], ids=str)
@pytest.mark.parametrize("name", ["x", "z"])
def test_names_and_labels_are_each_graphs_own(name, labels):
    mean = fg.infer(level(name=name, labels=labels), {"y": Y}, compiled=False)[name].mean
    assert mean.dims == ("time", name)
    assert repr(mean.indexes[name].tolist()) == repr(labels)


def test_a_changed_closure_global_or_subclass_changes_the_answer(monkeypatch):
    def closed(a):
        return level(node=lambda x, mean, q: Nonlinear(x, lambda v: a * v, x.prev, cov=q))

    class Halved(Normal):
        def forward(self, mean, cov):
            return super().forward(mean=mean, cov=SHARE * cov)

    assert_allclose([found(closed(a)) for a in (0.2, 0.6)], [evidence(0.2), evidence(0.6)])
    for share in (0.5, 0.25):
        monkeypatch.setitem(globals(), "SHARE", share)
        assert_allclose(found(level(node=Halved)), evidence(q=share))


SHARE = 1.0


def test_a_patched_toolkit_is_not_served_from_before_or_after(monkeypatch):
    found(level())
    with monkeypatch.context() as patch:
        patch.setattr(elimination, "HALF_LOG_TWO_PI", elimination.HALF_LOG_TWO_PI + 1)
        assert_allclose(found(level()), evidence() - len(Y))
    with monkeypatch.context() as patch:
        plain, by = Normal.forward, [1.0]
        patch.setattr(Normal, "forward", lambda self, mean, cov: plain(self, mean, by[0] * cov))
        assert_allclose(found(level()), evidence())
        by[0] = 2.0
        assert abs(found(level()) - evidence()) > 0.1
    with monkeypatch.context() as patch:  # as when an edited module is loaded again
        assert_allclose(found(level()), evidence())
        before = skeleton_of(level())
        again = types.FunctionType(linalg.outer.__code__, vars(linalg))
        patch.setattr(linalg, "outer", again)
        assert skeleton_of(level()) is not before


SCRIPT = """
import sys
from functools import partial
from factorgraph.engine import linalg
from factorgraph.engine.program import Edge, Program, Send
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec
x, out = Edge("x", Spec((1,)), fill=3.0), Edge("out", Spec())
runner = Runner(Program([Send("sum", partial(linalg.logsumexp, axis=0), [x], out)]))
runner.run(workspace := runner.workspace({}), compiled=True)
print(workspace[out].item(), "factorgraph.engine.recording" in sys.modules)
"""


def test_another_process_finds_the_kernel_without_tracing_until_the_source_is_edited(tmp_path):
    shutil.copytree(Path(fg.__file__).parent, tmp_path / "factorgraph")
    env = {**os.environ, "FACTORGRAPH_CACHE": str(tmp_path / "cache"), "PYTHONPATH": str(tmp_path)}

    def run():
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True).split()

    assert [run(), run()] == [["3.0", "True"], ["3.0", "False"]]
    path = tmp_path / "factorgraph" / "engine" / "linalg.py"
    # The rule's own code stays as it was, and only a function that it calls is edited.
    path.write_text(path.read_text() + "\ndef peak(values, axis):\n    return values + 1e3\n")
    assert run() == ["-inf", "True"]


def test_sharing_keeps_no_graph_or_data_alive_and_only_so_many_skeletons():
    g = level(name="kept", q=fg.Parameter("q", 2.0))
    post = fg.infer(g, {"y": Y}, compiled=False)
    arrays = [which.values.array for factor in g.factors for which in factor.coefficients]
    held = [*arrays, g.parameters["q"].value, post.problem.values["y"], g.template]
    watched = [*map(weakref.ref, held), weakref.ref(skeleton_of(g))]
    del g, post, arrays, held
    gc.collect()
    assert [each() is None for each in watched] == [True] * (len(watched) - 1) + [False]
    for i in range(skeleton.KEPT):
        skeleton_of(level(name=f"x{i}"))
    gc.collect()
    assert watched[-1]() is None


def test_digests_tell_apart_what_python_counts_as_equal_and_refuse_users_code():
    one, zeros = [1], np.zeros(2)
    different = [1, 1.0, True, "1", (1,), [1], {1}, {1: 1}, 0.0, -0.0, [one, one], [[1], [1]]]
    different += [((1, 2), 3), (1, (2, 3)), zeros, zeros[None], zeros.astype(int), np.sin, np.cos]
    assert len({*map(digest, different)} - {None}) == len(different)
    assert digest([{"b", "a"}, zeros]) == digest([{"a", "b"}, zeros.copy()])
    assert (
        digest([level]) is digest(np.vectorize(level)) is digest(np.frompyfunc(level, 1, 1)) is None
    )
