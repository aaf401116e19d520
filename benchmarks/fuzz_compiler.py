"""Random programs in NumPy, compiled as a user's functions are, against NumPy itself.

    python benchmarks/fuzz_compiler.py [programs] [first seed]

Every value of every program is compared, with the audit of compiled calls left out. A program may
be refused, and a call may be marked as in doubt: a real run then calls it back. None may differ.
"""

import collections
import os
import sys
import tempfile
import warnings
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.special

from factorgraph.engine import tree
from factorgraph.engine.program import Edge, Program, Send
from factorgraph.engine.runner import Runner
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.user_code import call_sites

UNARY = """
    np.negative np.abs np.fabs np.sign np.square np.reciprocal np.positive np.sqrt np.cbrt np.exp
    np.expm1 np.log np.log1p np.log2 np.log10 np.floor np.ceil np.rint np.sin np.cos np.tan np.tanh
    np.sinh np.cosh np.arcsin np.arccos np.arctan np.arcsinh np.arctanh np.deg2rad np.rad2deg
    np.isnan np.isinf np.isfinite np.logical_not np.invert np.ravel np.squeeze np.transpose np.copy
    np.atleast_1d np.zeros_like np.ones_like np.cumsum np.diag np.trace np.diagonal sp.gammaln
    sp.digamma sp.erf sp.erfc sp.expit sp.ndtr np.emath.sqrt np.linalg.trace np.linalg.diagonal
    np.round np.trunc np.degrees np.radians np.exp2 np.arccosh np.sinc np.nan_to_num np.signbit
    np.cumprod np.diff np.unwrap np.trapezoid np.sort np.median np.ptp np.nansum np.count_nonzero
    np.flip np.fliplr np.triu np.tril np.atleast_2d np.diagflat np.array np.asarray np.linalg.norm
    sp.softmax sp.log_softmax sp.logsumexp sp.logit sp.log_expit la.toeplitz la.norm
    np.gradient np.cov np.vander np.nanmean np.isneginf np.logaddexp.reduce sp.gamma sp.log_ndtr
""".split()  # noqa: SIM905
BINARY = """
    np.maximum np.minimum np.arctan2 np.hypot np.logaddexp np.float_power np.logical_and
    np.logical_or np.logical_xor np.dot np.outer np.vecdot np.matvec np.vecmat sp.xlogy
    np.fmax np.fmin np.fmod np.copysign np.heaviside np.isclose np.append np.kron np.inner np.vdot
    np.convolve np.polyval np.add.outer np.linalg.cross np.linspace la.block_diag min max
    np.correlate sp.huber sp.xlog1py
""".split()  # noqa: SIM905
SQUARE = """
    np.linalg.inv(q) np.linalg.det(q) np.linalg.slogdet(q)[0] np.linalg.slogdet(q)[1] la.expm(q/4)
    np.linalg.solve(q,y) la.solve(q,m.T) np.linalg.cholesky(q@q.T+np.eye(3)) np.linalg.cholesky(q)
    np.linalg.matrix_power(q,3) np.linalg.matrix_power(q,-2) la.solve_triangular(q,y,lower=True)
    np.linalg.inv(la.block_diag(q,2.0)) np.linalg.det(la.block_diag(s,q)) np.linalg.norm(q,1)
    np.linalg.norm(q,np.inf,axis=0) la.cho_solve((q,False),y) np.einsum('ii,i',q,y)
    np.linalg.lstsq(np.tanh(q[:,1:]),np.tanh(y))[0]
    np.linalg.pinv(np.tanh(q[1:])) np.linalg.pinv(np.tanh(q))
""".split()  # noqa: SIM905
JOINS = "np.hstack np.vstack np.column_stack np.dstack np.block np.array".split()  # noqa: SIM905
SUBSCRIPTS = ["i,i", "ij,j", "i,j->ji", "...i,...i->...", "ij,kj", "...,...", "ij,ij->j"]
OPERATORS = "+ - * / // % ** @ < <= > >= == != & | ^".split()  # noqa: SIM905
FOLDS = "sum prod max min any all mean argmax argmin var std".split()  # noqa: SIM905
NUMBERS = ["0", "1", "-1", "2", "3", "0.5", "-2.5", "0.1", "2.0", "True", "np.nan", "np.inf"]
NUMBERS += ["np.float32(0.1)", "np.int8(100)", "np.uint64(3)", "np.arange(3)", "np.eye(3) / 3"]
TYPES = ["float", "int", "bool", "np.float32", "np.int8", "np.uint8", "np.int32"]
KEYS = ["0", "-1", "1:", "::-1", ":2", "::2", "..., 0", "None", "..., None", "[0, -1]", ":, 1:"]
FORMS = [
    "v = {unary}({a})",
    "v = {unary}({a})",
    "v = {binary}({a}, {any})",
    "v = {binary}({any}, {a})",
    "v = {a} {operator} {any}",
    "v = {any} {operator} {a}",
    "v = {a} {operator} {b}",
    "v = np.{fold}({a}, axis={axis})",
    "v = {a}.{fold}({axis}, keepdims=True)",
    "v = np.where({a} > {number}, {b}, {any})",
    "v = np.clip({a}, {any}, {number})",
    "v = {a}.astype({type})",
    "v = {a}[{key}]",
    "v = {a}[{key}]",
    "v = {a}[{b}]",
    "v = np.take({a}, {b}, axis={axis})",
    "v = np.argsort({a}, axis={axis}, stable=True)",
    "v = np.argsort({a})",
    "v = np.searchsorted(np.array([-1.0, 0.0, 0.0, 2.0, np.inf]), {a}, side='{side}')",
    "v = np.searchsorted({a}, {b})",
    "v = np.concatenate([{a}, {b}], axis=-1)",
    "v = np.stack([{a}, {b}], axis=-1)",
    "v = np.array([{a}.max(), {b}.min()]).sum()",
    "v = {a}.reshape(-1, 1)",
    "v = {a}.T",
    "v = {a}",
    "v = {a}; v {update} {any}",
    "v = {a}[{key}]; v {update} {number}",
    "v = {a}.copy(); w = v[{key}]; w {update} {number}",
    "v = {a} if isinstance({a}, np.ndarray) else {b}",
    "v = {a} if np.isscalar({a}) else {b}",
    "try: v = {a} * float({b}.sum())\nexcept Exception: v = {a}",
    "q = np.array([y, *m]) + np.diag(x); v = {square}",
    "v = {join}([{a}, {b}])",
    "v = np.r_[{a}, {number}, {b}]",
    "v = np.c_[{a}, {b}]",
    "v = np.einsum('{subscripts}', {a}, {b})",
    "v = np.tensordot({a}, {b}, 1)",
    "v = np.roll({a}, 1, axis={axis})",
    "v = np.{fold}({a}, where={a} > 0, initial={number})",
    "v = np.piecewise({a}, [{a} < 0, {a} < -1], [np.exp, 2.0, np.negative])",
    "v = np.interp({a}, [2.5, 0.0, 1.0], [1.0, -1.0, 4.0], period=3)",
    "v = np.einsum('...i->i...', {a}); v {update} {number}",
    "v = np.tile({a}, 2)",
    "v = np.array_split({a}, 2)[1]",
    "v = np.pad({a}, 1)",
    "v = np.interp({a}, [-2.0, 0.0, 0.5, 3.0], [1.0, -1.0, 4.0, 2.0])",
    "v = np.array([{a}.max(), {number}], dtype={type})",
    "v = np.asarray({a}, float)",
    "v = np.zeros((2, 3)); v[{key}] = {any}",
    "v = np.eye(3); w = v.T[{key}]; w {update} {a}",
    "v = {a}; v[{key}] = {any}",
    "v = {a}.reshape(-1); v[{key}] = {any}",
    "v = {a}.T; v[{key}] {update} {any}",
    "v = {a}; v[{b}] = {any}",
    "v = {a}.copy(); v[v > {number}] = {any}",
    "v = ({a}[{a} > {number}] {operator} {any}).sum()",
    "v = x.copy(); v[p] = {unary}(y[p])",
    "v = {a}; v[v < {number}] {update} {any}",
    "v = {a} * 1.0 if {b}.max() > {number} else -1.0 * {a}",
    "v = {a}.max() > 0 and {b}.min() < 1 or s > 2",
    "v = [x[0], s, y[1]][i]",
    "v = {a}\nif {b}.sum() > 4: raise ValueError",
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 0.5, 8.0, 1e3, -720.0, 1e-300, np.inf, -np.inf, np.nan]
INPUTS = {"x": (3,), "y": (3,), "m": (2, 3), "s": (), "k": (3,), "i": (), "p": (3,)}
#: How many sets of inputs each program is run on.
TRIALS = 6
MODULES = {"np": np, "sp": scipy.special, "la": scipy.linalg}


class Case(NamedTuple):
    source: str
    function: object
    inputs: list


def inputs(rng, odd):
    """Return arguments in which about a share `odd` of the reals are special."""
    found = {}
    for name, shape in INPUTS.items():
        values = np.where(
            rng.random(shape) < odd, rng.choice(SPECIAL, shape), rng.normal(0, 3, shape)
        )
        if name in "ki":
            values = rng.integers(-2, 2 + 3 * (odd > 0), shape)
        found[name] = np.asarray(values > 0 if name == "p" else values)[()]
    return list(found.values())


def generate(seed, length=8):
    """Return a program whose statements NumPy runs on the first of its inputs."""
    rng = np.random.default_rng(seed)
    given = [inputs(rng, odd) for odd in np.linspace(0, 0.6, TRIALS)]
    names, lines = list(INPUTS), []

    def pick(options):
        return options[rng.integers(len(options))]

    while len(lines) < length:
        a, b, number = pick(names), pick(names), f"({pick(NUMBERS)})"
        parts = {"a": a, "b": b, "number": number, "any": pick([b, number]), "key": pick(KEYS)}
        parts |= {"unary": pick(UNARY), "binary": pick(BINARY), "operator": pick(OPERATORS)}
        parts |= {"fold": pick(FOLDS), "axis": pick([0, -1, None]), "type": pick(TYPES)}
        parts |= {"side": pick(["left", "right"]), "update": pick(["+=", "-=", "*=", "/=", "|="])}
        parts |= {"square": pick(SQUARE), "join": pick(JOINS), "subscripts": pick(SUBSCRIPTS)}
        line = pick(FORMS).format(**parts) + f"\nv{len(lines)} = v"
        case = _case([*lines, line], [*names, f"v{len(lines)}"], given)
        result = plainly(case, given[0])
        if result is None or not all(0 < np.size(x) < 200 for x in result):
            continue
        # Most programs should compile, or their later statements would never be compared.
        if rng.random() < 0.1 or _traces(case):
            names.append(f"v{len(lines)}")
            lines.append(line)
    return _case(lines, names, given)


def _case(lines, names, given):
    body = "\n".join([*lines, f"return {', '.join(names)}"]).replace("\n", "\n    ")
    source, scope = f"def f({', '.join(INPUTS)}):\n    {body}\n", dict(MODULES)
    exec(source, scope)
    return Case(source, scope["f"], given)


def plainly(case, given):
    """Return what NumPy gives, or None if it raises."""
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            return case.function(*(x.copy() for x in given))
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError):
        return None


def _runner(case):
    edges = [Edge(name, tree.spec_of(x)) for name, x in zip(INPUTS, case.inputs[0], strict=True)]
    out = Edge("out", tuple(tree.Spec(np.shape(x)) for x in plainly(case, case.inputs[0])))
    return Runner(Program([Send("f", case.function, edges, out)])), edges, out


def _traces(case):
    from factorgraph.engine.recording import Recording

    try:
        with warnings.catch_warnings(action="ignore"):
            sites = Recording(_runner(case)[0].program).sites
    except TraceError:
        return False
    return not any(site.called_back for site in sites)


def outcomes(case):
    """Yield "agrees", "refused", "in doubt" or a description of the difference, for each input."""
    runner, edges, out = _runner(case)
    if not _traces(case):
        yield "refused"
        return
    with warnings.catch_warnings(action="ignore"):
        kernel = runner.kernel()
    for given in case.inputs:
        workspace = runner.workspace({}, dict(zip(edges, given, strict=True)))
        call = kernel.prepare(workspace)
        call.unaudited()
        wanted = plainly(case, given)
        if call.log[1 + call_sites.FILLED + call_sites.DOUBTED]:
            yield "in doubt"
        elif wanted is None:
            yield f"NumPy raises at {given}"
        else:
            yield _compared(case, given, wanted, workspace[out])


def _compared(case, given, wanted, found):
    exact = True
    for i, (a, b) in enumerate(zip(wanted, found, strict=True)):
        if not np.allclose(b, a, rtol=1e-9, atol=1e-12, equal_nan=True):
            # Once a last digit differs, a step or a pole may make anything of it.
            if not exact and _sensitive(case, given, i, a):
                return "agrees up to a discontinuity"
            return f"{[*INPUTS, *(f'v{k}' for k in range(99))][i]} is {b}, not {a}, at {given}"
        exact = exact and np.array_equal(a, b, equal_nan=True)
    return "agrees"


def _sensitive(case, given, i, wanted):
    """Tell whether NumPy's own value moves when earlier ones move by a few of their last digits."""
    rng = np.random.default_rng(0)

    def jolt(v):
        if np.asarray(v).dtype != float:
            return v
        v *= 1 + 1e-15 * rng.integers(-4, 5, np.shape(v))
        return v

    scope = MODULES | {"jolt": jolt}
    exec(case.source.replace(" = v\n", " = jolt(v)\n"), scope)
    moved = [plainly(case._replace(function=scope["f"]), given) for _ in range(20)]
    return any(
        x is None or not np.allclose(x[i], wanted, rtol=1e-10, atol=1e-13, equal_nan=True)
        for x in moved
    )


FINE = ("agrees", "agrees up to a discontinuity", "refused", "in doubt")


def main(programs=3000, first=0):
    counts = collections.Counter()
    for seed in range(first, first + programs):
        case = generate(seed)
        for outcome in outcomes(case):
            counts[outcome if outcome in FINE else "DIFFERS"] += 1
            if outcome not in FINE:
                print(f"seed {seed}: {outcome}\n{case.source}", flush=True)
                break
    print(f"{programs} programs, {counts.pop('refused', 0)} of them refused. Runs: {dict(counts)}")
    return bool(counts["DIFFERS"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FACTORGRAPH_CACHE"] = folder
        sys.exit(main(*map(int, sys.argv[1:])))
