"""Telling quickly that a pickle of a user's code would come out as it did before."""

import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes)
_ABSENT = itertools.repeat(object())


class ChangeDetector:
    """The places that a pickler has read, and after `start`, what they held.

    Most hold numbers or code, and need only be the same objects still. Whatever can change in place
    and is not itself watched is compared by value.
    """

    def __init__(self) -> None:
        #: The values that went into the pickle.
        self.values: list[Any] = []
        #: The ids of those that were kept by reference, or all of whose parts are watched.
        self.covered: set[int] = set()
        self._readers: list[Callable[[], Iterable[Any]]] = []

    def attributes(self, target: Any, *names: str) -> None:
        """Watch two or more attributes of an object, and nothing else of it."""
        self.covered.add(id(target))
        self._readers.append(functools.partial(operator.attrgetter(*names), target))

    def items(self, mapping: Mapping[str, Any], names: Iterable[str], keys: bool = False) -> None:
        """Watch what a mapping has under some names, and with `keys`, which names it has."""
        self._readers.append(functools.partial(map, mapping.get, tuple(names), _ABSENT))
        if keys:
            self._readers.append(mapping.keys)

    def changeable(self) -> list[Any]:
        """Return the values that can change in place, and whose parts are not watched."""
        return [part for value in self.values for part in self._changeable(value)]

    def start(self, pickled: Callable[[list[Any]], Any]) -> Callable[[], bool]:
        """Return a test that nothing has changed from now on. False only means that it may have."""
        loose = self.changeable()
        arrays = [x for x in loose if type(x) is np.ndarray and x.dtype.kind in "fiub"]
        others = [x for x in loose if type(x) is not np.ndarray or x.dtype.kind not in "fiub"]
        readers = self._readers

        def objects() -> list[Any]:
            try:
                return [*itertools.chain.from_iterable(map(operator.call, readers))]
            except (ValueError, RuntimeError):  # an empty cell, or a change under way
                return [object()]

        def numbers() -> list[Any]:
            return [(x.shape, x.dtype, x.tobytes()) for x in arrays]

        held, contents, rest = objects(), numbers(), pickled(others) if others else None

        def unchanged() -> bool:
            now = objects()
            if len(now) != len(held) or not all(map(operator.is_, now, held)):
                return False
            return numbers() == contents and (rest is None or pickled(others).same(rest))

        return unchanged

    def _changeable(self, value: Any) -> Iterator[Any]:
        of = type(value)
        parts: tuple[Any, ...] = ()
        if of is tuple:
            parts = value
        elif of is types.MethodType:
            parts = (value.__func__, value.__self__)
        elif not (of in _IMMUTABLE or id(value) in self.covered or isinstance(value, np.number)):
            yield value
        for part in parts:
            yield from self._changeable(part)
