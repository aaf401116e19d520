"""Compiled rules give what NumPy gives."""

import platform

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose

from factorgraph.engine import linalg, tree
from factorgraph.engine.control import cond, each, loop
from factorgraph.engine.native import codegen, kernel
from factorgraph.engine.program import Edge, Map, Program, Repeat, Scan, Send, Shift
from factorgraph.engine.runner import Runner
from factorgraph.engine.tree import Spec
from factorgraph.engine.wiring import wire
from factorgraph.errors import ScheduleError

rng = np.random.default_rng(0)


def compiled(rule, *args, rare=False):
    with np.errstate(all="ignore"):
        expected = rule(*args)
    inputs = [Edge(f"in{i}", tree.spec_of(arg)) for i, arg in enumerate(args)]
    out = Edge("out", tree.spec_of(expected))
    send = wire("rule", rule, inputs, out)  # as a rule of the toolkit's own, which is not audited
    runner = Runner(Program([Scan("once", [send], rare=rare)]))
    workspace = runner.workspace({"once": 1}, dict(zip(inputs, args, strict=True)))
    assert runner.run(workspace, compiled=True)
    return workspace[out], expected


def agree(rule, *args, rare=False, rtol=1e-12, atol=1e-12):
    found, expected = compiled(rule, *args, rare=rare)
    for got, want in zip(tree.leaves(found), tree.leaves(expected), strict=True):
        assert_allclose(got, want, rtol=rtol, atol=atol)


@pytest.mark.parametrize("rare", [False, True])
@pytest.mark.parametrize(
    ("n", "k", "m"), [(1, 1, 1), (4, 4, 2), (3, 7, 1), (13, 9, 37), (1, 70, 5)]
)
def test_products_and_reductions_of_any_shape(n, k, m, rare):
    def rule(a, b, v):
        folds = [f(a, axis) for f in (np.sum, np.max, np.argmin) for axis in (0, 1, 2, None)]
        products = a @ b, b.mT @ a.mT, a @ v, v @ b, np.matvec(a, v), np.vecmat(v, b)
        return products, folds, (a > 0).any(-1), a.sum((0, 2)), np.concatenate([a.mT, 2 * a.mT], 1)

    agree(rule, rng.normal(size=(3, n, k)), rng.normal(size=(k, m)), rng.normal(size=k), rare=rare)


@pytest.mark.parametrize("n", [17, 41])
def test_products_skip_zeros_wherever_they_lie(n):
    def rule(U, V, a):
        return U @ a, U.mT @ a, a.mT @ U, (U @ V).mT @ (U @ V), U[..., 1:] @ a[1:], V @ U.mT

    i, j = np.indices((n, n))
    lone = (i == n - 1) & (j == 3)
    patterns = np.array([i <= j, i >= j, abs(i - j) < 2, i == j + 1, lone, lone.T, i < 0, i >= 0])
    U, V = rng.normal(size=(2, *patterns.shape)) * [patterns, patterns[[0, 0, 3, 1, 5, 7, 7, 6]]]
    agree(rule, U, V, rng.normal(size=(n, 19)), atol=1e-11)


@pytest.mark.parametrize("rare", [False, True])
def test_a_loop_overwrites_an_array_only_after_its_last_reader(rare):
    def step(_, held):
        plain, turned, shifted, first, second = held
        halved, before = 0.5 * plain + 1.0, plain.sum(0)
        doubled = 2.0 * second
        return (
            np.where(abs(halved) > 1.2, halved, before),
            turned - 0.5 * turned.T,
            shifted - shifted[:1] + 0.1 * doubled,
            doubled + plain,
            first + second.max(),
        )

    agree(lambda *start: loop(3, step, start), *rng.normal(size=(5, 14, 14)), rare=rare)


def test_exp_and_log_are_right_to_the_last_digits_and_keep_special_values():
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 800.0, -800.0]
    x = np.concatenate([rng.uniform(-707, 709, 3000), rng.normal(size=3000), special])
    agree(np.exp, x, rtol=1e-15, atol=0)
    y = np.concatenate([np.exp(x[:6000]), 1 + rng.normal(size=99) * 1e-9, special, [1e-310]])
    agree(np.log, y, rtol=1e-15, atol=0)
    agree(np.log1p, np.concatenate([y, -y, y - 1]), rtol=1e-15, atol=0)


def test_other_functions():
    def rule(x, k):
        trigonometry = np.sin(x), np.arctan2(x, 2), np.tanh(x), x % 0.7, x // 0.3, abs(x) ** 1.5
        special = [
            f(abs(x)) for f in (scipy.special.gammaln, scipy.special.psi, scipy.special.ndtr)
        ]
        integers = k % 3, k % 4, k // 3, k // 2, -k, k * x, x.astype(int), np.sign(k), k**2
        built = np.array([x[0] * x[1], np.cos(x[2])]), np.logaddexp(x, -x), np.cumsum(x)
        return trigonometry, special, integers, built, np.argsort(k, stable=True)

    agree(rule, rng.normal(size=11), rng.integers(-9, 9, 11))


def test_indexing_follows_numpy():
    def rule(a, i, many, edges):
        fixed = a[::-1, 1:, None, -1], a[[2, 0], :, [1, 1]], a[..., [3, 1]], a.T.reshape(-1, 3)
        moving = a[i], a[:, i], a[many], a[:, many, many], a[i, :, many], a[..., many]
        along = np.take_along_axis(a, np.argsort(a, 1), 1), np.searchsorted(edges, a)
        return fixed, moving, along, np.diagonal(a, 1, 1, 2), np.moveaxis(a, 0, -1)

    agree(rule, rng.normal(size=(3, 4, 5)), np.int64(-2), np.array([2, 0, -1]), np.arange(-2.0, 3))


@pytest.mark.parametrize("sign", [1.0, -1.0])
def test_branches_and_loops(sign):
    def rule(a, x):
        chosen = cond(x[0] > 0, lambda: (a @ x, x[0]), lambda: (-x, x[1]))
        swapped = loop(5, lambda i, pair: (pair[1], pair[0] + a[i]), (x, -x))
        halved = loop(50, lambda _, v: v / 2, x, until=lambda v: abs(v).max() < 0.01)
        return chosen, swapped, halved, each(5, lambda i: a[i] * i)

    agree(rule, rng.normal(size=(5, 5)), sign * np.arange(1.0, 6))


@pytest.mark.parametrize(
    ("n", "rare"), [(3, True), (13, True), (35, True), (25, False), (56, False)]
)
def test_a_factorisation_that_is_compiled_as_a_loop_gives_the_same(n, rare):
    roots = rng.normal(size=(2, n + 3, n))
    roots[1, :, 1] = 0.0
    wide = np.concatenate([roots.mT @ roots, rng.normal(size=(2, n, 2))], -1)

    def rule(x, root):
        halves = linalg.cholesky(linalg.upper_gram(root, root)), linalg.gram(root)
        return linalg.cholesky(x), linalg.cholesky(x[0], np.full(n, 1e-9), 0.2), halves

    agree(rule, wide, roots, rare=rare, atol=1e-10)


@pytest.mark.parametrize("n", [1, 3, 8, 21])
def test_factorisations(n):
    half = rng.normal(size=(2, n + 2, n))
    cov, right = half.mT @ half, rng.normal(size=(2, n, 3))
    thin = half[:, : n // 2] * np.logspace(-8, 8, n)
    (U, solved, root), _ = compiled(
        lambda S, B, V: (linalg.cholesky(S), linalg.solve(S, B), linalg.root(V)),
        *(cov, right, thin.mT @ thin),
    )
    assert_allclose(U, np.linalg.cholesky(cov).mT, atol=1e-11)
    assert_allclose(solved, np.linalg.solve(cov, right), atol=1e-10)
    assert_allclose(root.mT @ root, thin.mT @ thin, rtol=1e-9)
    assert (root[:, n // 2 :] == 0).all()


@pytest.mark.parametrize("mode", [False, True])
def test_scans_maps_rings_and_sums(mode):
    data = Edge("data", Spec((2,)), ("time", "batch"))
    decay = Edge("decay", Spec(), ("time",), ring={"time": 2}, fill=1.0)
    state = Edge("state", Spec((2,)), ("time", "batch"), fill=0.0)
    total = Edge("total", Spec((2,)), fill=0.0)
    before = {"time": Shift(-1)}
    body = [
        Send("decay", lambda d: 0.5 * d, [decay.at(before)], decay),
        Send("step", lambda x, d, y: x + d * y, [state.at(before), decay, data], state),
        Send("sum", lambda x: x, [state], total, add=True),
    ]
    runner = Runner(Program([Scan("time", [Map("batch", body)], start=1)]))
    y = rng.normal(size=(6, 3, 2))
    workspace = runner.workspace({"time": 6, "batch": 3}, {data: y})
    runner.run(workspace, mode)
    expected = np.cumsum(y[1:] * 0.5 ** np.arange(1, 6)[:, None, None], 0)
    assert_allclose(workspace[state][1:], expected)
    assert_allclose(workspace[total], expected.sum((0, 1)))


@pytest.mark.parametrize("mode", [False, True])
def test_a_repeat_stops_when_told(mode):
    x, done = Edge("x", Spec(), fill=1.0), Edge("done")
    body = [Send("double", lambda x: (2 * x, x > 10), [x], (x, done))]
    runner = Runner(Program([Repeat("sweep", body, until=done)]))
    workspace = runner.workspace({"sweep": 100})
    runner.run(workspace, mode)
    assert workspace[x] == 32


def test_a_rule_that_cannot_even_be_called_back_runs_in_numpy_and_the_table_says_so():
    x = Edge("x", Spec(), fill=2.0)
    following = {float(n): n + 1.0 for n in range(2, 4002)}  # no made-up argument is a key
    program = Program([Scan("time", [Send("odd", lambda x: following[x], [x], x)])])
    runner = Runner(program)
    workspace = runner.workspace({"time": 4000})
    assert not runner.run(workspace)
    assert workspace[x] == 4002
    assert "runs in NumPy" in str(program)
    with pytest.raises(ScheduleError, match="odd cannot be compiled"):
        runner.run(workspace, compiled=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("host", [("x86-64", ""), ("sandybridge", "+avx")])
def test_narrower_vectors_give_the_same_answers(host, monkeypatch):
    codegen.host()  # which also starts LLVM
    monkeypatch.setattr(codegen, "host", lambda: host)
    monkeypatch.setattr(codegen, "_RECENT", [])
    monkeypatch.setattr(kernel, "_compiler", lambda: repr(host))

    def rule(a, b):
        return linalg.solve(a @ a.mT, b), linalg.logsumexp(b, 0), np.floor(b).argmax(1)

    agree(rule, rng.normal(size=(11, 19)), rng.normal(size=(11, 7)), atol=1e-10)


@pytest.mark.parametrize("shape", [(13, 2), (33, 3), (50, 4), (7, 5, 2), (15, 2, 2), (4, 9, 1, 2)])
def test_many_short_rows_share_vectors(shape):
    def rule(a, column, row):
        joined = np.concatenate([a * column, a[::-1] - row], 0)
        return joined, a > row, np.where(column > 0, a, row), a[..., :1] * a[..., None, 0] + a

    agree(rule, *(rng.normal(size=s) for s in (shape, (*shape[:-1], 1), shape[-1:])))


OPERATIONS = [
    lambda a, b: a.mT,
    lambda a, b: a[::-1, : -(-a.shape[1] // 2)],
    lambda a, b: a[1 % len(a) :: 2],
    lambda a, b: a.reshape(a.shape[::-1]),
    lambda a, b: a.mT @ np.sin(a),
    lambda a, b: a @ (a.mT[:, :1] * b[-1:]),
    lambda a, b: np.concatenate([a, np.exp(-a * a)], 0),
    lambda a, b: np.concatenate([a * b[0, 0], a.max(1, keepdims=True), a], 1),
    lambda a, b: np.where(a > a.mean(0), a, b.sum()),
    lambda a, b: np.cumsum(a, 1) / a.shape[1],
    lambda a, b: a[np.argmax(b[0]) % len(a)][None] * a,
    lambda a, b: cond(b[0, 0] > 0, lambda: a + b[0, -1], lambda: np.tanh(a)),
    lambda a, b: loop(3, lambda k, x: 0.5 * x + a[k % len(a)], a),
]


@pytest.mark.parametrize("seed", range(6))
def test_random_compositions_follow_numpy(seed):
    own = np.random.default_rng(seed)
    steps = [(own.integers(len(OPERATIONS)), *own.integers(i + 2, size=2)) for i in range(12)]

    def rule(*found):
        for operation, a, b in steps:
            found += (OPERATIONS[operation](found[a], found[b]),)
        return found[-5:]

    shapes = own.choice([1, 2, 3, 5, 8, 9, 17, 33], (2, 2))
    agree(rule, *(own.normal(size=s) for s in shapes), rare=seed % 3 == 0, rtol=1e-7, atol=1e-7)
