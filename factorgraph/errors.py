"""The toolkit's errors and warnings. Each names the user's variable or factor, and the cure."""

import contextlib
import contextvars
import difflib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any


def abridged(things: Any, most: int, written: Callable[[Any], str] = str) -> str:
    """Return the first few of a sequence for a message, and an ellipsis if there are more."""
    return ", ".join(map(written, things[:most])) + ", ..." * (len(things) > most)


class FactorGraphError(Exception):
    """Base of every error that the toolkit raises on purpose."""


class GraphError(FactorGraphError, ValueError):
    """A variable, expression, factor or parameter is not well formed."""


class DataError(FactorGraphError, ValueError):
    """The data do not fit the graph."""


class UnknownNameError(FactorGraphError, KeyError):
    """A name matches no variable, component, state, parameter or edge."""

    def __init__(self, kind: str, name: object, known: Iterable[object], where: str = "") -> None:
        names = [str(each) for each in known]
        near = difflib.get_close_matches(str(name), names, n=1)
        listed = abridged(names, 12, repr)
        hint = f" Did you mean {near[0]!r}?" if near and near[0] != str(name) else ""
        super().__init__(f"There is no {kind} {name!r}{where}.{hint} Known: {listed or 'none'}.")
        self._given = (kind, name, names, where)

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), self._given


class ImpossibleEvidenceError(DataError):
    """The data have probability zero under the graph."""


def impossible(subject: str, cause: str) -> ImpossibleEvidenceError:
    """Return the error for some evidence that a `cause` rules out."""
    return ImpossibleEvidenceError(
        f"{subject} is impossible: {cause}. Check the data, or give the zero probability or zero "
        "noise that rules it out a small positive value."
    )


class ImproperError(FactorGraphError, ValueError):
    """A belief is flat along some direction, so the quantity asked for does not exist."""


class ScheduleError(FactorGraphError, ValueError):
    """A schedule cannot run on this graph, or is not well formed."""


class MissingRuleError(ScheduleError):
    """A factor has no rule for the message that the schedule needs."""


class TooLargeError(FactorGraphError, MemoryError):
    """The problem would not fit in memory. Raised before allocating."""


class FileError(FactorGraphError, ValueError):
    """A file cannot be read or written. The message starts with its name."""


class ConvergenceWarning(UserWarning):
    """An iteration ended before it met its tolerance, so its result has `converged` False."""


class PerformanceWarning(UserWarning):
    """A user's function cannot be compiled, so the compiled loop calls it back."""


_inner = contextvars.ContextVar[list[str] | None]("inner", default=None)
#: Packages whose frames lie between the user's call and a warning.
_NOT_THE_USER = ("factorgraph", "functools", "contextlib")


def warn_unconverged(what: str, cure: str) -> None:
    """Raise a `ConvergenceWarning` at the user's line: "`what` did not converge. `cure`".

    An iteration calls this once, as it ends unconverged, unless the user fixed its length.
    """
    message = f"{what} did not converge. {cure}"
    if (held := _inner.get()) is not None:
        held.append(message)
    else:
        warnings.warn(message, ConvergenceWarning, stacklevel=users_line()[2])


@contextlib.contextmanager
def inner_iterations() -> Iterator[list[str]]:
    """Collect this thread's warnings of non-convergence, for a caller that reports on the whole."""
    held: list[str] = []
    token = _inner.set(held)
    try:
        yield held
    finally:
        _inner.reset(token)


def users_line() -> tuple[str, int, int]:
    """Return the file and line that called the toolkit, and their `stacklevel` for the caller."""
    level, frame = 0, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        level, frame = level + 1, frame.f_back
    return frame.f_code.co_filename, frame.f_lineno, level
