"""Calling a user's plain function from compiled code, where it cannot be traced.

The kernel puts the arguments in a row of its log, calls the address that it finds in that log, and
reads the result from the same row. So the machine code holds no address, and may be cached.
"""

import contextlib
import ctypes
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tracing.traced import Traced
from factorgraph.engine.tree import Tree
from factorgraph.engine.user_code.attempts import Untraceable, set_aside
from factorgraph.engine.user_code.branching import is_number
from factorgraph.errors import PerformanceWarning

_ENTRY = ctypes.CFUNCTYPE(None)
#: The warnings that have been shown, for Python's filters.
_SHOWN: dict[Any, Any] = {}


class Bare(NamedTuple):
    """A user's function of arrays, without the checks around it, and the size of its result.

    `fetch` returns the function as it is to run now.
    """

    fetch: Callable[[], Callable[..., Any]]
    size: int


def result_form(run: Callable[[Tree], Tree], given: Tree, why: Untraceable) -> Tree:
    """Return a result of a function, found by trying it on made-up values of traced arguments."""
    rng = np.random.default_rng(0)

    def made_up(leaf: Any, low: float, high: float) -> Any:
        if not isinstance(leaf, Traced):
            return leaf
        values = rng.uniform(low, high, leaf.shape) * (leaf.dtype == float)
        if leaf.ndim > 1 and leaf.shape[-1] == leaf.shape[-2]:  # it may be a covariance
            values = values * np.eye(leaf.shape[-1])
        return np.asarray(values, leaf.dtype)[()]

    for span in ((0.3, 0.7), (1.0, 1.0), (0.0, 0.0), (2.0, 9.0), (-0.7, -0.3), (200.0, 400.0)):
        point = tree.apply(lambda leaf, span=span: made_up(leaf, *span), given)
        with contextlib.suppress(Exception), set_aside():
            # A function that returns 0 here may return 0.5 elsewhere.
            return tree.apply(lambda x: float(x) if type(x) is int else x, run(point))
    raise TraceError(why.reason)


def fill(outputs: Sequence[np.ndarray], result: Tree) -> bool:
    """Put the numbers of a result where the kernel reads them, and tell whether they fit there."""
    found = [np.asarray(leaf) for leaf in tree.leaves(result) if is_number(leaf)]
    if [x.shape for x in found] != [x.shape for x in outputs]:
        return False
    for output, value in zip(outputs, found, strict=True):
        if not np.can_cast(value.dtype, output.dtype, "same_kind"):
            return False
        output[...] = value
    return True


def directly(
    bare: Bare, inputs: Sequence[np.ndarray], output: np.ndarray, checked: Callable[[], None]
) -> Callable[[], None]:
    """Return a call with the least work around it. `checked` repeats one that fails, to say why."""
    function, shape, asarray = bare.fetch(), output.shape, np.asarray
    takers = [x.copy if x.ndim else (lambda x=x: x[()]) for x in inputs]
    first, alone = takers[0], len(takers) == 1

    def call() -> None:
        try:
            y = asarray(function(first()) if alone else function(*[f() for f in takers]), float)
            output[...] = y if y.shape == shape else y.reshape(shape)
        except (ArithmeticError, IndexError, TypeError, ValueError):
            checked()
            raise

    return call


def entry(calls: list[Callable[[], None]], failed: Callable[[BaseException], None]) -> Any:
    """Return a C function that makes the call in a list, and hands any exception to `failed`.

    It resumes a generator, which is inside its ``try`` already. A function could meet Ctrl-C before
    it got there, and ctypes would print that and carry on.
    """

    def serve() -> Generator[None]:
        while True:
            try:
                while True:
                    yield
                    for call in calls:
                        call()
            except GeneratorExit:
                return
            except BaseException as error:
                failed(error)

    server = serve()
    next(server)
    return _ENTRY(server.__next__)


def announce(function: object, why: Untraceable) -> None:
    """Warn, at the user's line, that a function is called back."""
    why.said, (file, line) = True, why.line
    message = (
        f"{function} cannot be compiled at line {line} of {file}: {why.reason}. It is called back "
        "from the compiled loop, which gives the same answer more slowly."
    )
    warnings.warn_explicit(message, PerformanceWarning, file, line, registry=_SHOWN)
