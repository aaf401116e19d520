"""The attempts at tracing a user's function, and the reason if all of them fail.

Each runs a private copy of the code, so that no stand-in is left behind in the user's objects.
"""

import contextlib
import functools
import pickle
import random
import traceback
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.packages import is_library
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tracing.traced import Traced, writable
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.branching import Exploration, lifted
from factorgraph.engine.user_code.pinning import Session
from factorgraph.engine.user_code.substitution import substitute, substitute_and_join
from factorgraph.errors import users_line

#: A file and a line in it.
Line = tuple[str, int]


@dataclass
class Untraceable:
    """Why a function is called back, the user's line at fault, and whether that has been said."""

    reason: str
    line: Line
    said: bool = False


def traced(
    function: Callable[..., Tree], given: Tree
) -> tuple[Tree, Array, Line | None] | Untraceable:
    """Return the result of a call, whether it is in doubt, and where the function starts.

    The code is first taken as it is. Failing that, NumPy is substituted and branches are followed:
    within each helper if that can be done, and otherwise through the whole call.
    """
    recorder, code = trace.recorder(), None
    sites, refusal = len(recorder.sites), recorder.refusal
    for change in (None, substitute_and_join, substitute):
        run = functools.partial(_run, function, given, change is not None)
        exploration, recorder.refusal = Exploration(run, branches=change is not None), None
        try:
            with Session.current() as session, session.on_copies(change) as copies:
                result, doubt = _unless_stateful(exploration.joined, copies.changed)
            return result, doubt, _start(exploration.code)
        except Exception as error:  # a real fault shows again when the function is called back
            cause, code = recorder.refusal or error, exploration.code or code
            failure = str(cause), _line(cause) or _line(error)
            del recorder.sites[sites:]
        finally:
            recorder.refusal = refusal
    return Untraceable(failure[0], failure[1] or _start(code) or users_line()[:2])


def _run(function: Callable[..., Tree], given: Tree, substituted: bool) -> Tree:
    def own(leaf: Any) -> Any:
        leaf = leaf.copy() if isinstance(leaf, Traced | np.ndarray) else leaf
        return writable(leaf) if substituted else leaf

    args, named = tree.apply(own, given)
    return lifted(function(*args, **named))


def _unless_stateful(run: Callable[[], Any], changed: Callable[[], bool]) -> Any:
    for _ in range(3):  # the first call may only fill a cache, or another thread may have drawn
        draws = _random_states()
        found = run()
        drew = draws != _random_states()
        if not (changed() or drew):
            return found
    raise TraceError("it draws random numbers" if drew else "it changes the values that it reads")


def _random_states() -> tuple[Any, ...]:
    """Return the states of the two generators that a function can reach without holding one."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))  # noqa: NPY002


def _start(code: types.CodeType | None) -> Line | None:
    return None if code is None else (code.co_filename, code.co_firstlineno)


def _line(error: BaseException) -> Line | None:
    """Return the innermost of the user's lines that an error has passed through."""
    frames = reversed([*traceback.walk_tb(error.__traceback__)])
    own = ((f.f_code.co_filename, line) for f, line in frames if not is_library(f.f_globals))
    return next(own, None)


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Within a trace, run a private copy of users' code on real arrays."""
    token = trace.RECORDER.set(None)
    try:
        with Session.current() as session, session.on_copies(None):
            yield
    finally:
        trace.RECORDER.reset(token)
