"""Recording a user's function once for each way through it, and joining those with `cond`."""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.control import cond
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.paths import MOST_PATHS, PATH, Fork, Path
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array, Tree
from factorgraph.engine.user_code.pickling import Reach


class _RaisesError(Exception):
    """The function raises on every path from some test on. The cause is the first such error."""


class Exploration:
    """Records ``run()``, following its tests of traced values if `branches` allows that.

    Only the path that the values take is computed, so the others may be undefined there. Where the
    function would raise, the result is marked as in doubt.

    Attributes
    ----------
    code
        The user's function, once it has been seen running.
    paths
        How many ways through it have been found.
    """

    def __init__(self, run: Callable[[], Tree], branches: bool) -> None:
        self._run, self._branches, self.paths = run, branches, 1
        self.code: types.CodeType | None = None
        self._form: Any = None

    def joined(self) -> tuple[Tree, Array]:
        """Return the result, and whether it is in doubt. With one path it is as `run` gave it."""
        try:
            return self._from(())
        except _RaisesError as error:
            raise error.__cause__ or error from None

    def _from(self, outcomes: tuple[bool, ...]) -> tuple[Tree, Array]:
        path = Path(outcomes if self._branches else None)
        token = PATH.set(path)
        try:
            with trace.recorder().users_code() as doubts:
                result = lifted(self._run()) if outcomes else self._run()
        except Fork as fork:
            if self.paths == MOST_PATHS:
                error = TraceError(f"there are more than {MOST_PATHS} ways through it")
                raise error.with_traceback(fork.__traceback__) from None
        except TraceError:
            raise
        except Exception as error:
            raise _RaisesError from error
        finally:
            PATH.reset(token)
            self.code = self.code or path.code
        if path.fork is not None:
            self.paths += 1
            return self._both(Traced(path.fork), outcomes, path.choosing)
        if outcomes:
            self._require_one_form(result)
        return result, any_of(doubts)

    def _both(self, test: Traced, outcomes: tuple[bool, ...], choosing: bool) -> tuple[Tree, Array]:
        first: list[Tree] = []

        def yes() -> tuple[list[Traced], Array]:
            result, doubt = self._from((*outcomes, True))
            first.append(result)
            return [leaf for leaf in tree.leaves(result) if is_number(leaf)], doubt

        def no() -> tuple[list[Array], Array]:
            try:
                result, doubt = self._from((*outcomes, False))
            except _RaisesError:
                result, doubt = tree.apply(_zeros, first[0]), np.True_
            return [leaf for leaf in tree.leaves(result, first[0]) if is_number(leaf)], doubt

        try:
            numbers, doubt = cond(test, yes, no)
        except _RaisesError:
            if choosing:  # an index has passed the end, and so would every later one
                raise
            result, doubt = self._from((*outcomes, False))
            return result, doubt | test
        return with_numbers(first[0], numbers), doubt

    def _require_one_form(self, result: Tree) -> None:
        form = {at: x.shape if is_number(x) else repr(x) for at, x in tree.named(result)}
        self._form = self._form or form
        if form != self._form:
            raise TraceError("its branches return different shapes")


def self_contained(helper: Callable[..., Tree]) -> Callable[..., Tree]:
    """Return a function whose paths join as it returns, so that its caller's do not multiply.

    It is run once for each path, so one that branches must leave its arguments as they were.
    """

    @functools.wraps(helper)
    def joined(*args: Any, **named: Any) -> Tree:
        outer, reach = PATH.get(), Reach([args, named], ["__dict__"])
        if outer is None:
            return helper(*args, **named)
        before = reach.pickled()
        arrays = [x for x in before.kept if isinstance(x, Traced)]
        nodes, returned = [x.node for x in arrays], []

        def run() -> Tree:
            try:
                returned.append(helper(*args, **named))
                return returned[-1]
            finally:
                path = PATH.get()
                if path is not None and (path.outcomes or path.fork):
                    same = map(operator.is_, nodes, [x.node for x in arrays])
                    if not (all(same) and reach.pickled().same(before)):
                        raise TraceError("a function that branches changes its arguments")

        exploration = Exploration(run, branches=True)
        try:
            result, doubt = exploration.joined()
        finally:
            outer.code = outer.code or exploration.code
        if isinstance(doubt, Traced):
            trace.recorder().doubt(doubt)
        if exploration.paths > 1:
            _tie(arrays, returned, result)
        return result

    return joined


def _tie(arguments: list[Traced], returned: list[Tree], result: Tree) -> None:
    """Mark the results that share an argument's memory on some path: a write must not miss one."""
    for each in returned:
        for leaf, joined in zip(tree.leaves(each, result), tree.leaves(result), strict=True):
            family = (leaf.family or [leaf]) if isinstance(leaf, Traced) and leaf.ndim else []
            for argument in arguments:
                if any(member is argument for member in family):
                    if joined.family is not None and joined.family is not argument.family:
                        raise TraceError("a function returns one of several of its arguments")
                    argument.share(joined, None)


def is_number(leaf: Any) -> bool:
    """Tell whether a leaf of a result holds any numbers."""
    if isinstance(leaf, Traced | np.ndarray | np.generic):
        return bool(leaf.size)
    return isinstance(leaf, int | float)


def with_numbers(like: Tree, numbers: Any) -> Tree:
    """Return a tree with other arrays in place of those that hold numbers."""
    supply = iter(numbers)
    return tree.apply(lambda leaf: next(supply) if is_number(leaf) else leaf, like)


def any_of(flags: Any) -> Array:
    """Tell whether any of some flags, traced or not, is true."""
    found: Array = np.False_
    for flag in flags:
        found = flag if found is np.False_ else found | flag
    return found


def lifted(result: Tree) -> Tree:
    """Return a result with all of its numbers traced."""
    return tree.apply(lambda leaf: Traced(node_of(leaf)) if is_number(leaf) else leaf, result)


def _zeros(leaf: Any) -> Any:
    return np.zeros(leaf.shape, leaf.dtype) if is_number(leaf) else leaf
