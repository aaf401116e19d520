"""One way through a user's function that branches on traced values."""

import itertools
import sys
import types
from collections.abc import Callable, Sequence
from contextvars import ContextVar

from factorgraph.engine.packages import is_library
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import TraceError, TraceNode

#: The most ways through a function, and the most tests of traced values along one of them.
MOST_PATHS, MOST_TESTS = 64, 24


class Fork(BaseException):
    """Ends a run at a test whose outcome has not been chosen. ``except Exception`` lets it by."""


class Path:
    """A run in which the tests of traced values come out as `outcomes` says; None allows no test.

    Attributes
    ----------
    fork
        The first test beyond those, at which the run was ended.
    choosing
        Whether that test asks if an integer has one particular value.
    code
        The user's function that first computed with a traced array.
    """

    def __init__(self, outcomes: Sequence[bool] | None) -> None:
        self.outcomes, self.choosing = outcomes, False
        self.fork: TraceNode | None = None
        self.code: types.CodeType | None = None
        self._made: dict[TraceNode, bool] = {}
        self._scope = trace.recorder().scopes[-1]

    def decide(self, test: TraceNode) -> bool:
        """Return the outcome of a test on this path."""
        if test in self._made:
            return self._made[test]
        if self.outcomes is None or trace.recorder().scopes[-1] is not self._scope:
            raise TraceError("it branches on a value")
        if len(self._made) == MOST_TESTS:
            raise TraceError(f"it tests values more than {MOST_TESTS} times in a call")
        if len(self._made) == len(self.outcomes):
            self.fork = self.fork or test
            raise Fork
        return self._made.setdefault(test, self.outcomes[len(self._made)])

    def choose(self, equals: Callable[[int], TraceNode]) -> int:
        """Return the value of an integer on this path, trying zero, one and so on."""
        try:
            return next(number for number in itertools.count() if self.decide(equals(number)))
        except Fork:
            self.choosing = True
            raise

    def locate(self) -> None:
        """Note the user's function that is running, if none has been noted."""
        frame: types.FrameType | None = sys._getframe()
        while self.code is None and frame is not None:
            self.code = None if is_library(frame.f_globals) else frame.f_code
            frame = frame.f_back


PATH: ContextVar[Path | None] = ContextVar("path", default=None)
