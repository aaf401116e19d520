"""Which machine code a program has, looked up without tracing it: in this process, or on disk."""

import marshal
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from factorgraph.engine import revision
from factorgraph.engine.digests import digest
from factorgraph.engine.native import cache
from factorgraph.engine.program import Edge, Loop, Program, Send

#: How many entries a process remembers.
KEPT = 1024
#: How many entries it writes for one kernel: programs that hold numbers could make any amount.
MOST_ALIKE = 4
#: For some classes, all of an object that a recording can depend on.
PARTS: dict[type, Callable[[Any], Any]] = {
    Edge: lambda x: (x.like, x.dims, x.ring, x.fill),
    Send: lambda x: (x.rule, x.inputs, x.output, x.add),
}

#: The slots that name an edge or a loop.
_OF_PARTS = ("array", "start", "stop")
_KNOWN: OrderedDict[tuple[int, str], "Entry"] = OrderedDict()
_LOCK = threading.Lock()


class Entry(NamedTuple):
    """A recording's fingerprint, and its slots with each edge and loop as a number."""

    fingerprint: str
    slots: list[tuple[Any, ...]]


class Listing:
    """A program's place in the catalogue. One that runs users' code has none, so is traced."""

    def __init__(self, program: Program) -> None:
        self._parts: list[Any] = [*program.edges, *program.loops]
        whole = program.steps, program.recurring, (sys.version, np.__version__, __file__)
        name, now = digest(whole, PARTS), revision.current()
        self._key = None if name is None or now is None else (now, name)

    def read(self) -> Entry | None:
        """Return the fingerprint and the slots of an equal program's recording, if any."""
        if self._key is None:
            return None
        entry = _KNOWN.get(self._key)
        if entry is None and (stored := cache.read(self._key[1])):
            *fields, manifest = marshal.loads(stored)
            entry = Entry(*fields) if revision.matches(manifest) else None
        if entry is None or revision.current() != self._key[0]:
            return None
        self._remember(entry)
        slots = [
            (what, self._parts[rest[0]], *rest[1:]) if what in _OF_PARTS else (what, *rest)
            for what, *rest in entry.slots
        ]
        return Entry(entry.fingerprint, slots)

    def write(self, fingerprint: str, slots: list[tuple[Any, ...]]) -> None:
        """Enter the recording of this program."""
        if self._key is None or revision.current() != self._key[0]:
            return
        places = {part: i for i, part in enumerate(self._parts)}
        if any(isinstance(x, Edge | Loop) and x not in places for slot in slots for x in slot):
            return  # an edge that only ends a loop
        entry = Entry(fingerprint, [tuple(places.get(x, x) for x in slot) for slot in slots])
        self._remember(entry)
        alike = sum(each.fingerprint == fingerprint for each in [*_KNOWN.values()])
        if alike <= MOST_ALIKE and (manifest := revision.manifest()):
            cache.write(self._key[1], marshal.dumps((*entry, manifest)))

    def _remember(self, entry: Entry) -> None:
        assert self._key is not None
        with _LOCK:
            _KNOWN[self._key] = entry
            if len(_KNOWN) > KEPT:
                _KNOWN.popitem(last=False)
