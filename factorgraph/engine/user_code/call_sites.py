"""The logs that a kernel keeps of users' functions, and their audit against the plain code."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.tracing.trace import TraceError, TraceNode
from factorgraph.engine.tracing.traced import Traced
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code import callbacks
from factorgraph.engine.user_code.attempts import Line, Untraceable
from factorgraph.engine.user_code.branching import is_number
from factorgraph.engine.user_code.pinning import Session
from factorgraph.errors import FactorGraphError, users_line

if TYPE_CHECKING:
    from factorgraph.engine.user_code.auditing import Function

#: A site's log starts with these integers: the calls so far, the number of the next to be kept, how
#: many have been, the address to call back, and whether each of the two rows for faults is filled.
CALLS, DUE, KEPT, ENTRY, FILLED, HEADER = 0, 1, 2, 3, 4, 6
#: The rows of a log: a result that is not finite, one that is in doubt, and then the samples.
UNSOUND, DOUBTED, SAMPLES = 0, 1, 2
#: The most samples in a log, and the most numbers in them unless there is only one.
MOST_SAMPLES, MOST_NUMBERS = 16, 2**16
#: Once this many samples of a site have agreed, a run checks only one sample of each function.
TRUSTED_AFTER = 24
#: Results agree to this share of their size, or else to what round-off in the arguments does.
AGREEMENT = 1e-10
#: The most arrays of one result that an error shows.
MOST_SHOWN = 4


class DisagreementError(TraceError):
    """A compiled call gave something other than what the plain function gives."""

    def __init__(self, site: "CallSite", what: str) -> None:
        self.site, self.what = site, what
        self.send, self.reason = site.send, f"{site.function} {what}"
        super().__init__(f"{site.send.label} cannot be compiled: {self.reason}")

    def mend(self) -> bool:
        """Have later recordings call the function back, and tell whether that is a change."""
        site = self.site
        if not site.called_back and site.function.refusal is None:
            site.function.refuse(Untraceable(f"it {self.what}", site.line or users_line()[:2]))
        return not site.called_back


class CallSite:
    """One place in a recording where a user's function is called, and the layout of its log."""

    def __init__(
        self,
        function: "Function",
        given: Tree,
        inputs: Sequence[TraceNode],
        outputs: Sequence[TraceNode],
        line: Line | None,
        called_back: bool = False,
    ) -> None:
        self.function, self.line, self.called_back = function, line, called_back
        self.agreed = self.start = 0
        #: The send whose rule makes the call.
        self.send: Any = None
        self._given = tree.apply(lambda x: ... if isinstance(x, Traced) else x, given)
        #: Whether the arguments are all traced arrays, given in order.
        self._flat = not given[1] and all(isinstance(x, Traced) for x in given[0])
        self._forms = [(node.shape, np.dtype(node.kind)) for node in (*inputs, *outputs)]
        self._inputs = len(inputs)
        self._width = sum(math.prod(shape) for shape, _ in self._forms)
        self.samples = min(max(MOST_NUMBERS // max(self._width, 1), 1), MOST_SAMPLES)
        if called_back:  # its one row is for the call under way
            self.samples = 1
        #: The length of the log, in which each number has eight bytes.
        self.size = HEADER + (SAMPLES + self.samples) * self._width

    def compared(self, log: np.ndarray, row: int) -> tuple[Tree, Tree]:
        """Return the arguments in a row and the plain function's result, if the row has that."""
        arrays = [array[()] for array in self._arrays(log, row)]
        given, found = self._arguments(arrays), arrays[self._inputs :]
        if self.called_back:
            return given, found
        try:
            result = self.function.run(given)
            agrees = row != DOUBTED and self._agrees(given, _numbers(result), found)
        except FactorGraphError as error:
            if row == DOUBTED:
                raise
            raise DisagreementError(self, f"fails: {error}") from error
        except Exception as error:  # it shows again, with its own traceback, when NumPy runs it
            raise DisagreementError(self, f"fails at {shown(given)}: {error}") from error
        if not agrees:
            raise DisagreementError(
                self,
                f"gives {shown(result)} at {shown(given)}, where its compiled form is in doubt "
                f"and gives {shown(found)}",
            )
        self.agreed += 1
        return given, result

    def caller(self, log: np.ndarray) -> Callable[[], Callable[[], None]]:
        """Return what gives, at the start of each run, the call that the kernel is to make."""
        arrays, bare = self._arrays(log, SAMPLES), self.function.bare
        inputs, outputs = arrays[: self._inputs], arrays[self._inputs :]

        def call() -> None:
            result = self.function.run(self._arguments([array[()] for array in inputs]))
            if not callbacks.fill(outputs, result):
                raise DisagreementError(self, "returns arrays whose shapes or types vary")

        if bare is None or not (self._flat and inputs):
            return lambda: call
        return functools.partial(callbacks.directly, bare, inputs, outputs[0], call)

    def _arrays(self, log: np.ndarray, row: int) -> list[np.ndarray]:
        """Return views of the arguments and the results in a row of the log."""
        arrays, at = [], HEADER + row * self._width
        for shape, dtype in self._forms:
            arrays.append(np.ndarray(shape, dtype, log, 8 * at))
            at += arrays[-1].size
        return arrays

    def _arguments(self, arrays: list[Array]) -> Tree:
        if self._flat:
            return tuple(arrays[: self._inputs]), {}
        supply = iter(arrays)
        return tree.apply(lambda leaf: next(supply) if leaf is ... else leaf, self._given)

    def _agrees(self, given: Tree, wanted: list[np.ndarray], found: list[Array]) -> bool:
        if _plainly_equal(wanted, found):
            return True
        # The branches of a `cond` are broadcast to one shape. Any other misfit raises.
        wanted = [np.broadcast_to(a, b.shape) for a, b in zip(wanted, found, strict=True)]
        slack = [1e-14 + AGREEMENT * abs(x[np.isfinite(x)]).max(initial=0.0) for x in wanted]
        if all(map(_close, wanted, found, slack)):
            return True
        rng = np.random.default_rng(0)

        def jolted(x: Any) -> Any:
            return x * (1 + 1e-14 * rng.standard_normal(np.shape(x))) if is_real(x) else x

        # What is not a function of its arguments would pass for sensitive to them.
        if not all(map(_close, wanted, _numbers(self.function.run(given)), slack)):
            return False
        for _ in range(8):
            moved = _numbers(self.function.run(tree.apply(jolted, given)))
            gaps = [10 * abs(a - b) for a, b in zip(moved, wanted, strict=True)]
            slack = [*map(np.fmax, slack, gaps)]
        return all(map(_close, wanted, found, slack))


class Audit:
    """The logs of one call of a kernel. Entry 0 of `log` counts the rows filled since `check`."""

    def __init__(self, sites: Sequence[CallSite]) -> None:
        self.log = np.zeros(1 + sum(site.size for site in sites), np.int64)
        starts = itertools.accumulate((site.size for site in sites), initial=1)
        self._logs = {site: self.log[at:] for site, at in zip(sites, starts, strict=False)}

    def calling_back(
        self, run: Callable[[], None], stop: Callable[[bool], None]
    ) -> Callable[[], None]:
        """Return a run of the kernel that serves its callbacks, and raises what one of them does.

        ``stop(True)`` makes the kernel leave its loops.
        """
        logs = {site: log for site, log in self._logs.items() if site.called_back}
        callers = [(site.caller(log), list[Callable[[], None]]()) for site, log in logs.items()]
        errors: list[BaseException] = []

        def failed(error: BaseException) -> None:
            errors.append(error)
            stop(True)
            for _, calls in callers:
                calls.clear()

        self._entries = [callbacks.entry(calls, failed) for _, calls in callers]
        for log, entry in zip(logs.values(), self._entries, strict=True):
            log[DUE], log[ENTRY] = 2**62, ctypes.cast(entry, ctypes.c_void_p).value or 0

        def served() -> None:
            with Session.current(), np.errstate(all="ignore"):
                for caller, calls in callers:
                    calls[:] = [caller()]
                try:
                    run()
                finally:
                    if errors:
                        stop(False)
                        self._clear()
                        raise errors.pop()
            for site in logs:
                if (why := site.function.refusal) is not None and not why.said:
                    callbacks.announce(site.function, why)

        return served

    def check(self, faults: list[FactorGraphError] | None) -> None:
        """Raise `DisagreementError` unless the plain functions bear out the logs; report faults."""
        try:
            try:
                unsound = self._compared(Session(hasty=True))
            except (DisagreementError, FactorGraphError):  # perhaps with a function changed since
                unsound = self._compared(Session())
        except DisagreementError:
            raise  # the logs stay as they are, so any later run fails in the same way
        except BaseException:
            self._clear()
            raise
        self._clear()
        if unsound:
            _, function, given, result = min(unsound, key=lambda each: each[0])
            function.report(given, result, faults)

    def _clear(self) -> None:
        for log in self._logs.values():
            log[KEPT] = log[FILLED + UNSOUND] = log[FILLED + DOUBTED] = 0
        self.log[0] = 0

    def _compared(self, session: Session) -> list[tuple[int, "Function", Tree, Tree]]:
        """Compare what is new, and return each call that is not finite, with its turn."""
        unsound, sampled = [], set()
        with session, np.errstate(all="ignore"):
            for site, log in self._logs.items():
                header, function = log[:HEADER].tolist(), site.function
                rows = range(SAMPLES, SAMPLES + min(header[KEPT], site.samples))
                if site.agreed >= TRUSTED_AFTER:
                    rows = rows[-1:] if (function.name, function.owner) not in sampled else rows[:0]
                for row in [*rows, *[DOUBTED] * bool(header[FILLED + DOUBTED])]:
                    site.compared(log, row)
                    sampled.add((function.name, function.owner))
                if order := header[FILLED + UNSOUND]:
                    unsound.append((order, function, *site.compared(log, UNSOUND)))
        return unsound


def _numeric(leaf: Any) -> bool:
    return isinstance(leaf, Traced | np.ndarray | np.generic)


def is_real(leaf: Any) -> bool:
    """Tell whether a leaf of a tree holds floats."""
    return leaf.dtype.kind == "f" if _numeric(leaf) else isinstance(leaf, float)


def _numbers(result: Tree) -> list[np.ndarray]:
    return [np.asarray(leaf, float) for leaf in tree.leaves(result) if is_number(leaf)]


def _plainly_equal(wanted: list[np.ndarray], found: list[Array]) -> bool:
    """Tell whether arrays agree in shape and in each entry, which for small ones is quick."""
    for a, b in zip(wanted, found, strict=True):
        if a.shape != b.shape:
            return False
        if a.tobytes() != b.tobytes() or a.dtype != b.dtype:
            pairs = zip(a.ravel().tolist(), b.ravel().tolist(), strict=True)
            if a.size > 64 or not all(math.isclose(*two, rel_tol=AGREEMENT) for two in pairs):
                return False
    return True


def _close(a: Array, b: Array, slack: Array) -> bool:
    near = (abs(a - b) <= slack) & np.isfinite(a - b)
    return bool((near | (a == b) | ((a != a) & (b != b))).all())


def shown(values: Tree) -> str:
    """Return the numbers of a tree as an error shows them."""
    with np.printoptions(threshold=12, linewidth=10**6):
        parts = [str(leaf).replace("\n", "") for leaf in tree.leaves(values) if is_number(leaf)]
    parts[MOST_SHOWN:] = ["..."] * (len(parts) > MOST_SHOWN)
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"
