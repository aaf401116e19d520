"""The one way in which a rule calls a user's function, and the audit of its compiled form.

A recording is only a guess at what a function does: the function may notice the stand-ins, or read
a clock. So compiled code keeps the arguments and results of some of its calls, and of the first
that goes wrong, and the plain function is then held against them. One that disagrees, or that
cannot be traced, is called back.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from factorgraph.engine import attempts, callbacks, trace, tree
from factorgraph.engine.attempts import Line, Untraceable
from factorgraph.engine.branching import any_of, is_number, with_numbers
from factorgraph.engine.pickling import is_toolkits
from factorgraph.engine.pinning import Pin, Session
from factorgraph.engine.trace import RECORDER, TraceError, TraceNode
from factorgraph.engine.traced import Traced, node_of
from factorgraph.engine.tree import Array, Tree
from factorgraph.errors import DataError, FactorGraphError, users_line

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

_EXCUSED: ContextVar[Array] = ContextVar("excused", default=np.False_)
#: For each factor, or function that has none: the functions that are called back, by name.
_UNTRACEABLE = weakref.WeakKeyDictionary[Any, dict[str, Untraceable]]()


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


class Function:
    """A user's function, as a rule calls it.

    Parameters
    ----------
    plain
        Takes and returns trees of arrays.
    name, owner
        What errors call it, and the factor that it belongs to, whose pin `plain` reads.
    bare
        What `plain` calls, if it only passes on its arguments and checks the result's size.
    """

    def __init__(
        self,
        plain: Callable[..., Tree],
        name: str,
        owner: Any = None,
        bare: callbacks.Bare | None = None,
    ) -> None:
        self.plain, self.name, self.owner, self.bare = plain, name, owner, bare

    @property
    def refusal(self) -> Untraceable | None:
        """Why compiled code calls it back, if it does."""
        return _UNTRACEABLE.get(self if self.owner is None else self.owner, {}).get(self.name)

    def refuse(self, why: Untraceable) -> None:
        """Have compiled code call it back from now on."""
        _UNTRACEABLE.setdefault(self if self.owner is None else self.owner, {})[self.name] = why

    def __call__(
        self, args: Sequence[Tree], named: Tree = None, sound: Callable[[Tree], Array] | None = None
    ) -> Tree:
        """Return ``plain(*args, **named)``, given copies, since it may write into them.

        It is an error if ``sound(result)`` is false although the arguments are finite.
        """
        given = (tuple(args), named or {})
        with Session.current() as session:
            if RECORDER.get() is not None:
                return self._recorded(given, sound)
            result = self.run(given)
        if sound is not None and not sound(result) and _blamed(given):
            self.report(given, result, session.faults)
        return result

    def run(self, given: Tree) -> Tree:
        """Call the plain function on copies of real arguments."""
        args, named = _copied(given)
        return self.plain(*args, **named)

    def report(self, given: Tree, result: Tree, faults: list[FactorGraphError] | None) -> None:
        """Raise the error for a result that is not finite, or note it if it is the first."""
        if faults:
            return
        point = [*map(_shown, given[0]), *(f"{k}={_shown(x)}" for k, x in given[1].items())]
        error = DataError(
            f"{self} returns {_shown(result)} at ({', '.join(point)}), so the result is undefined. "
            "It must be finite wherever the beliefs reach, which is several standard deviations "
            "from their means. Clip its argument, as in np.sqrt(np.maximum(x, 0)), or model a "
            "variable without bounds, such as a logarithm."
        )
        if faults is None:
            raise error
        faults.append(error)

    def __str__(self) -> str:
        return f"The {self.name}" + (f" of {self.owner}" if self.owner is not None else "")

    def _recorded(self, given: Tree, sound: Callable[[Tree], Array] | None) -> Tree:
        recorder, plain = trace.recorder(), self._pinned()
        inputs = [leaf.node for leaf in tree.leaves(given) if isinstance(leaf, Traced)]
        found = self.refusal or attempts.traced(plain, given)
        if isinstance(found, Untraceable):
            self.refuse(found)
            result, site = self._called_back(plain, given, inputs, found)
            doubt, start = False, site.start
        else:
            result, doubt, line = found
            site = CallSite(self, given, inputs, _nodes(result), line)
            start = recorder.log(site)
        outputs = _nodes(result)
        faults = [False if sound is None else ~sound(result) & _blamed(given), doubt]
        nodes = [*map(node_of, faults), *inputs, *outputs]
        attrs = (recorder.slot("log"), start, site.samples, len(outputs))
        whole = trace.place(recorder.outermost(nodes), "audit", nodes, attrs=attrs)
        return with_numbers(result, _results(whole, outputs))

    def _pinned(self) -> Callable[..., Tree]:
        """Return `plain` as a function that takes its code from a pin, which can give a copy."""
        if self.owner is not None:
            return self.plain
        pin = Pin([self.plain])
        return lambda *args, **named: pin.roots()[0](*args, **named)

    def _called_back(
        self, plain: Callable[..., Tree], given: Tree, inputs: list[TraceNode], why: Untraceable
    ) -> tuple[Tree, "CallSite"]:
        recorder = trace.recorder()
        if self.bare is not None:
            like = np.zeros(self.bare.size)
        else:
            like = callbacks.result_form(lambda at: plain(*at[0], **at[1]), _copied(given), why)
        outputs = _nodes(like)
        site = CallSite(self, given, inputs, outputs, why.line, called_back=True)
        site.start = recorder.log(site)
        # It may keep a state, so it reads every loop's index, and no call is hoisted or skipped.
        turns = [scope.arguments[0] for scope in recorder.scopes if scope.arguments]
        forms = tuple((node.shape, node.kind) for node in outputs)
        attrs = (recorder.slot("log"), site.start, len(turns), forms)
        whole = trace.place(recorder.scopes[-1], "callback", [*turns, *inputs], attrs=attrs)
        return with_numbers(like, _results(whole, outputs)), site


def _nodes(result: Tree) -> list[TraceNode]:
    return [node_of(leaf) for leaf in tree.leaves(result) if is_number(leaf)]


def _results(whole: TraceNode, like: Sequence[TraceNode]) -> Iterator[Traced]:
    for i, node in enumerate(like):
        yield Traced(trace.place(whole.scope, "result", [whole], node.shape, node.kind, i))


def guarded(rule: Callable[..., Tree], name: str) -> Callable[..., Tree]:
    """Return a rule that calls a user's as a `Function`. The toolkit's own come back unchanged."""
    if is_toolkits(rule) or isinstance(rule, np.ufunc):
        return rule
    function = Function(rule, name)
    return functools.update_wrapper(functools.partial(_through, function), rule)


def unguarded(rule: Callable[..., Tree]) -> Callable[..., Tree]:
    """Return the user's own rule behind a `guarded` one, and any other as it is."""
    through = isinstance(rule, functools.partial) and rule.func is _through
    return rule.args[0].plain if through else rule  # type: ignore[attr-defined]


def _through(function: Function, *args: Tree) -> Tree:
    return _copied(function(args))  # it may reuse the array that it returns


@contextlib.contextmanager
def excused(flag: Array) -> Iterator[None]:
    """If a flag is true, let users' functions be undefined: the rule will discard their results."""
    token = _EXCUSED.set(flag)
    try:
        yield
    finally:
        _EXCUSED.reset(token)


def _blamed(given: Tree) -> Array:
    return finite(given) & ~_EXCUSED.get()


def finite(values: Tree) -> Array:
    """Tell whether every number in a tree is finite."""
    return ~any_of([~np.isfinite(x).all() for x in tree.leaves(values) if _real(x)])


def defined(values: Tree) -> Array:
    """Tell whether a tree is free of NaN."""
    return ~any_of([np.isnan(x).any() for x in tree.leaves(values) if _real(x)])


class CallSite:
    """One place in a recording where a user's function is called, and the layout of its log."""

    def __init__(
        self,
        function: Function,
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
            raise DisagreementError(self, f"fails at {_shown(given)}: {error}") from error
        if not agrees:
            raise DisagreementError(
                self,
                f"gives {_shown(result)} at {_shown(given)}, where its compiled form is in doubt "
                f"and gives {_shown(found)}",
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
            return x * (1 + 1e-14 * rng.standard_normal(np.shape(x))) if _real(x) else x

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

    def _compared(self, session: Session) -> list[tuple[int, Function, Tree, Tree]]:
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


def _copied(values: Tree) -> Tree:
    return tree.apply(lambda x: x.copy() if type(x) is np.ndarray else x, values)


def _numeric(leaf: Any) -> bool:
    return isinstance(leaf, Traced | np.ndarray | np.generic)


def _real(leaf: Any) -> bool:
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


def _shown(values: Tree) -> str:
    with np.printoptions(threshold=12, linewidth=10**6):
        parts = [str(leaf).replace("\n", "") for leaf in tree.leaves(values) if is_number(leaf)]
    parts[MOST_SHOWN:] = ["..."] * (len(parts) > MOST_SHOWN)
    return parts[0] if len(parts) == 1 else f"({', '.join(parts)})"
