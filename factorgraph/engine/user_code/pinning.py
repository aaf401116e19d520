"""Holding a user's code to what it was at one moment, whatever the user changes afterwards."""

import contextlib
import copy
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Self

from factorgraph.engine.user_code.pickling import Pickled, Reach
from factorgraph.errors import FactorGraphError, GraphError

#: What a copy of some code finds in place of each value that it reads; see `Pickled.load`.
Change = Callable[[Any], Any] | None
#: Past this many bytes the time of a pickle goes on its arrays, and watching would save nothing.
MOST_WATCHED = 2**18


class Pin:
    """Some functions or objects, with all that they read, as they were when the pin was made.

    The user's own objects are used for as long as nothing else changes them, so their side effects
    are seen. After that a private copy takes over. `names` is as for `Reach`.
    """

    def __init__(self, roots: Sequence[Any], names: Collection[str] = ()) -> None:
        self.originals, self._names = list(roots), names
        self._reach = Reach(roots, names)
        self._state = self._reach.pickled()
        self._copied = False
        #: A quick test that the roots still pickle as `_state`, once they have done so twice.
        self._unchanged: Callable[[], bool] = bool
        self._lock = threading.Lock()

    def outdated(self) -> bool:
        """Tell whether the user's objects now differ from what is pinned."""
        return self._copied or self._differing() is not None

    def roots(self) -> list[Any]:
        """Return the roots as they were. Within a `Session`, they are compared only once."""
        session = _SESSION.get()
        if session is None:
            return self._current()
        if session.hasty:
            return self._reach.roots
        if self not in session.used:
            session.used[self] = self._current()
        return session.used[self] if session.copies is None else session.copies.roots(self)

    def duplicate(self, change: Change) -> "Pin":
        """Return a pin on a new copy of the code."""
        twin = object.__new__(Pin)
        vars(twin).update(vars(self), _reach=copy.copy(self._reach), _lock=threading.Lock())
        twin._reach.roots = twin.originals = self._state.load(change)
        twin._state, twin._unchanged = twin._reach.pickled(), bool
        return twin

    def settle(self) -> bool:
        """Accept what the code has done to its own state, and tell whether that was anything."""
        with self._lock:
            state = self._differing()
            self._state = state or self._state
            return state is not None

    def _differing(self) -> Pickled | None:
        """Return the roots as they stand, unless that is as `_state` has them."""
        if self._unchanged():
            return None
        self._unchanged, state = bool, self._reach.pickled()
        if not state.same(self._state):
            return state
        if len(state.content) <= MOST_WATCHED:
            self._unchanged = state.watch.start(self._reach.pickled)
        return None

    def _current(self) -> list[Any]:
        with self._lock:
            if not self._copied and self.outdated():
                try:
                    self._reach = Reach(self._state.load(), self._names)
                except Exception as error:
                    raise GraphError(
                        "Something that your functions read has changed since this result or "
                        f"stream was made, and its earlier state cannot be rebuilt: {error}. Make "
                        "the result or the stream again."
                    ) from error
                self._state, self._copied = self._reach.pickled(), True
            return self._reach.roots

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # whoever loads the code pins it again


class Copies:
    """Private copies of pinned code, each made when it is first needed."""

    def __init__(self, change: Change) -> None:
        self._change = change
        self._pins: dict[Pin, Pin] = {}
        self._run: set[Pin] = set()
        self._spoilt: set[Pin] = set()

    def roots(self, pin: Pin) -> list[Any]:
        """Return the copies of a pin's roots; if there can be none, the roots themselves."""
        if pin not in self._pins:
            try:
                self._pins[pin] = pin if pin._reach.concurrent else pin.duplicate(self._change)
            except Exception:  # in whatever way one of the user's objects refuses
                self._pins[pin] = pin
        self._run.add(pin)
        return self._pins[pin]._reach.roots

    def changed(self) -> bool:
        """Tell whether the copies have changed their own state since this was last asked."""
        run, self._run = self._run, set()
        changed = {pin for pin in run if self._pins[pin].settle()}
        self._spoilt |= changed
        return bool(changed)

    def renew(self) -> None:
        """Drop the copies that have changed."""
        self.changed()
        while self._spoilt:
            del self._pins[self._spoilt.pop()]


class Session:
    """A stretch of the toolkit's work, during which only users' functions change their own state.

    Attributes
    ----------
    faults
        Where the errors of functions that are not finite go. With None they are raised.
    hasty
        Whether to take on trust that nothing has changed, for work that is checked afterwards.
    """

    def __init__(self, faults: list[FactorGraphError] | None = None, hasty: bool = False) -> None:
        self.faults, self.hasty = faults, hasty
        self._depth = 0
        self.used: dict[Pin, list[Any]] = {}
        self.copies: Copies | None = None
        self._made: dict[Change, Copies] = {}

    @contextlib.contextmanager
    def on_copies(self, change: Change) -> Iterator[Copies]:
        """Have pins give private copies of their code, whose changes of state are then dropped."""
        copies = self._made.setdefault(change, Copies(change))
        outer, self.copies = self.copies, copies
        try:
            yield copies
        finally:
            self.copies = outer
            if outer is not copies:
                copies.renew()

    @classmethod
    def current(cls) -> "Session":
        """Return the session that is open, or else a new one. Either may be entered."""
        return _SESSION.get() or cls()

    def __enter__(self) -> Self:
        if not self._depth:
            self._token = _SESSION.set(self)
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            _SESSION.reset(self._token)
            for pin in self.used:
                pin.settle()


_SESSION: ContextVar[Session | None] = ContextVar("session", default=None)
