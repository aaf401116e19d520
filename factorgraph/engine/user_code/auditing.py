"""The one way in which a rule calls a user's function, and the audit of its compiled form.

A recording is only a guess at what a function does: the function may notice the stand-ins, or read
a clock. So compiled code keeps the arguments and results of some of its calls, and of the first
that goes wrong, and the plain function is then held against them. One that disagrees, or that
cannot be traced, is called back.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.packages import is_toolkits
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import RECORDER, TraceNode
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code import attempts, callbacks
from factorgraph.engine.user_code.attempts import Untraceable
from factorgraph.engine.user_code.branching import any_of, is_number, with_numbers
from factorgraph.engine.user_code.call_sites import CallSite, is_real, shown
from factorgraph.engine.user_code.pinning import Pin, Session
from factorgraph.errors import DataError, FactorGraphError

_EXCUSED: ContextVar[Array] = ContextVar("excused", default=np.False_)
#: For each pin, or factor or function that has none: the functions that are called back.
_UNTRACEABLE = weakref.WeakKeyDictionary[Any, dict[Hashable, Untraceable]]()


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
        holder, place = self._place()
        return _UNTRACEABLE.get(holder, {}).get((place, self.name))

    def refuse(self, why: Untraceable) -> None:
        """Have compiled code call it back from now on."""
        holder, place = self._place()
        _UNTRACEABLE.setdefault(holder, {})[place, self.name] = why

    def _place(self) -> tuple[Any, int]:
        """Return what holds the code, and where. Copies of a factor have that in common."""
        if pin := getattr(self.owner, "_pin", None):
            return pin, self.owner._pin_index
        return self if self.owner is None else self.owner, 0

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
        args, named = given
        return self.plain(*_copied(args), **(named and _copied(named)))

    def report(self, given: Tree, result: Tree, faults: list[FactorGraphError] | None) -> None:
        """Raise the error for a result that is not sound, or note it if it is the first."""
        if faults is None:
            raise DataError(self.complaint(given, result))
        if not faults:
            faults.append(DataError(self.complaint(given, result)))

    def complaint(self, given: Tree, result: Tree) -> str:
        """Return the message of that error."""
        point = [*map(shown, given[0]), *(f"{k}={shown(x)}" for k, x in given[1].items())]
        return (
            f"{self} returns {shown(result)} at ({', '.join(point)}), so the result is undefined. "
            "It must be finite wherever the beliefs reach, which is several standard deviations "
            "from their means. Clip its argument, as in np.sqrt(np.maximum(x, 0)), or model a "
            "variable without bounds, such as a logarithm."
        )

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
    ) -> tuple[Tree, CallSite]:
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


def calls_back(pin: Pin) -> bool:
    """Tell whether any of a pin's functions has had to be called back."""
    return pin in _UNTRACEABLE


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
    return ~any_of([~np.isfinite(x).all() for x in tree.leaves(values) if is_real(x)])


def defined(values: Tree) -> Array:
    """Tell whether a tree is free of NaN."""
    return ~any_of([np.isnan(x).any() for x in tree.leaves(values) if is_real(x)])


def _copied(values: Tree) -> Tree:
    return tree.apply(lambda x: x.copy() if type(x) is np.ndarray else x, values)
