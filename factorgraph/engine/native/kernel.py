"""Compiling a program, loading the machine code, and calling it on a workspace."""

import array
import ctypes
import functools
import hashlib
import marshal
import math
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from factorgraph import memory
from factorgraph.engine.catalogue import Entry, Listing
from factorgraph.engine.native import cache, codegen
from factorgraph.engine.program import Loop, Program
from factorgraph.engine.user_code.call_sites import Audit
from factorgraph.engine.workspace import Workspace

if TYPE_CHECKING:
    from factorgraph.engine.recording import Recording

#: How many kernels stay in memory, besides those that are in use.
KEPT = 256
#: A compile that takes longer than this says so.
QUIET_SECONDS = 2.0
#: A run expected to take longer than this leaves the main thread free to hear Ctrl-C.
PROMPT_SECONDS = 0.1

_COMPILING = threading.Lock()
_byte_of = ctypes.c_char.from_buffer
_LOCKED = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


class Code(NamedTuple):
    """Machine code in memory, which lasts as long as its `function`."""

    function: Any
    scratch_bytes: int


class Kernel:
    """A compiled program. It holds no messages, so threads may share it."""

    def __init__(
        self,
        code: Code,
        slots: list[tuple[Any, ...]],
        numbers: np.ndarray | None = None,
        sites: Sequence[Any] = (),
    ) -> None:
        self.function, self.scratch_bytes = code
        self._slots, self._numbers = slots, numbers
        #: The calls of users' functions, which each run is audited at.
        self.sites = sites
        #: Whether it calls users' code, which must then run in the caller's thread and no other.
        self.calls_back = any(site.called_back for site in self.sites)
        self._arrays = [(i + 1, s[1], s[2]) for i, s in enumerate(self._slots) if s[0] == "array"]
        self._latest: tuple[dict[str, int] | None, list[int], int] = (None, [], 0)
        #: How long the last run took for each loop iteration; unknown at first.
        self.pace = float("inf")

    @classmethod
    def listed(cls, entry: Entry) -> "Kernel | None":
        """Return the kernel of an entry in the catalogue, if its code is in memory or on disk."""
        code = _code(entry.fingerprint, None)
        return code and cls(code, entry.slots)

    @classmethod
    @memory.uncollected()
    def of(cls, program: Program, listing: Listing) -> "Kernel":
        """Return a program's kernel, tracing and compiling only as far as need be."""
        if (entry := listing.read()) and (kernel := cls.listed(entry)):
            return kernel
        from factorgraph.engine.recording import Recording

        recording = Recording.of(program)
        fingerprint = recording.fingerprint()
        code = _code(fingerprint, recording)
        assert code is not None
        if not (recording.sites or recording.numbers.size):
            listing.write(fingerprint, recording.slots)
        return cls(code, recording.slots, recording.numbers, recording.sites)

    def prepare(self, workspace: Workspace) -> "Call":
        """Return the program as a call on the arrays that the workspace holds now."""
        sizes, table, iterations = self._latest
        if workspace.spans or sizes != workspace.sizes:
            table, iterations = self._extents(workspace)
            if not workspace.spans:
                self._latest = dict(workspace.sizes), table, iterations
        table, arrays = table.copy(), workspace.arrays
        for slot, edge, leaf in self._arrays:
            table[slot] = _address(arrays[edge][leaf])
        return Call(self, workspace, table, iterations)

    def run(self, calls: Sequence["Call"]) -> None:
        """Make calls side by side, in such a way that Ctrl-C stops them promptly."""
        began, iterations = time.perf_counter(), sum([call.iterations for call in calls])
        prompt = self.pace * iterations < PROMPT_SECONDS or self.calls_back
        if prompt and len(calls) == 1:
            calls[0].unaudited()
        else:
            _in_threads(calls, prompt)
        self.pace = (time.perf_counter() - began) * len(calls) / iterations
        for call in calls if self.sites else ():
            call.audit()

    def _extents(self, workspace: Workspace) -> tuple[list[int], int]:
        """Return the table with all but its addresses filled in, and a measure of the work."""
        table, longest = [0], dict[str, int]()
        for what, *subject in self._slots:
            if what in ("start", "stop"):
                span, dim = workspace.span(subject[0]), subject[0].dim
                table.append(getattr(span, what))
                longest[dim] = max(longest.get(dim, 1), len(span))
            elif what == "numbers":
                table.append(_address(self._numbers))
            else:
                table.append(workspace.sizes[subject[0]] if what == "size" else 0)
        return table, math.prod(longest.values())


class Call:
    """A kernel tied to a workspace. ``call.run()`` costs well under a microsecond over the work."""

    def __init__(
        self, kernel: Kernel, workspace: Workspace, table: list[int], iterations: int
    ) -> None:
        self.iterations = iterations
        self._kernel, self._alive = kernel, list(workspace.arrays.values())
        #: What the kernel is told at run time; see `bounds`.
        self.table = array.array("q", table)
        self._scratch = np.empty(kernel.scratch_bytes + 64, np.uint8)
        aligned = ctypes.c_void_p(-(-_address(self._scratch) // 64) * 64)
        slots = ctypes.c_void_p(self.table.buffer_info()[0])
        self.unaudited: Callable[[], None] = functools.partial(kernel.function, slots, aligned)
        #: Runs the program in this thread, for as long as this object lives. If it calls users'
        #: functions it may raise as `Audit.check` does, and the messages are then spoilt.
        self.run = self.unaudited
        if kernel.sites:
            audit = Audit(kernel.sites)
            self.log = audit.log
            self.table[1 + kernel._slots.index(("log",))] = _address(audit.log)
            if kernel.calls_back:  # each call would otherwise wait for the interpreter's lock
                locked = functools.partial(ctypes.cast(kernel.function, _LOCKED), slots, aligned)
                stop = functools.partial(self.table.__setitem__, 0)
                self.unaudited = audit.calling_back(locked, stop)
            self.audit = functools.partial(audit.check, workspace.faults)
            self.run = functools.partial(_audited, self.unaudited, audit.log.data, self.audit)

    def bounds(self, loop: Loop) -> tuple[int, int]:
        """Return where `table` holds a loop's start and stop, which may change between runs."""
        slots = self._kernel._slots
        return 1 + slots.index(("start", loop)), 1 + slots.index(("stop", loop))

    def recall(self, unchanged: bool) -> None:
        """Say whether a recurring program's work on its constants still stands from the last run.

        The constants are the edges that no send writes, read at positions that no loop moves.
        """
        self.table[1 + self._kernel._slots.index(("recall",))] = unchanged

    def stop(self, stopped: bool = True) -> None:
        """Make a run in another thread leave its loops."""
        self.table[0] = stopped


def _audited(run: Callable[[], None], log: memoryview, audit: Callable[[], None]) -> None:
    run()
    if log[0]:
        audit()


def _in_threads(calls: Sequence[Call], prompt: bool) -> None:
    """Run each call in a thread of its own; the first in this one, if it will end promptly."""
    waiting = {call: threading.Event() for call in calls[prompt:]}

    def work(call: Call) -> None:
        call.unaudited()
        waiting[call].set()

    threads = [threading.Thread(target=work, args=(call,)) for call in waiting]
    try:
        for thread in threads:
            thread.start()
        if prompt:
            calls[0].unaudited()
        for finished in waiting.values():
            while not finished.wait(PROMPT_SECONDS):
                pass
    except BaseException:
        for (call, finished), thread in zip(waiting.items(), threads, strict=True):
            call.stop()
            if thread.ident is not None:
                finished.wait()
                call.stop(False)
        raise


def _address(values: Any) -> int:
    try:  # three times quicker than `ctypes.data`
        return ctypes.addressof(_byte_of(values))
    except (TypeError, ValueError):  # read-only, or empty
        return values.ctypes.data


_LOADED: OrderedDict[str, Code] = OrderedDict()


def _code(fingerprint: str, recording: "Recording | None") -> Code | None:
    """Return machine code from memory, or from disk, or else from a recording if there is one."""
    key = hashlib.sha256((_compiler() + fingerprint).encode()).hexdigest()
    with _COMPILING:
        if (code := _LOADED.pop(key, None)) is None:
            stored = cache.fetch(key, lambda: _compile(recording)) if recording else cache.read(key)
            if stored is None:
                return None
            scratch_bytes, objects = marshal.loads(stored)
            code = Code(codegen.linked(objects), scratch_bytes)
        _LOADED[key] = code
        if len(_LOADED) > KEPT:
            _LOADED.popitem(last=False)
        return code


@functools.cache
def _compiler() -> str:
    """Return everything besides the recording that decides what code comes out."""
    here = Path(__file__).parent
    paths = [*sorted(here.glob("*.py")), here.parent / "user_code/call_sites.py"]  # the logs
    sources = [path.read_text("utf-8") for path in paths]
    return "\n".join([*codegen.platform(), *sources])


def _compile(recording: "Recording") -> bytes:
    """Return the size of the scratch block and the object code."""
    from factorgraph.engine.native.lowering import Lowering

    notice = threading.Timer(
        QUIET_SECONDS,
        lambda: print("factorgraph: compiling; this is done once per structure", file=sys.stderr),
    )
    notice.start()
    try:
        machine = Lowering(recording, codegen.width()).machine
        return marshal.dumps((machine.scratch_bytes, codegen.objects(machine.builder)))
    finally:
        notice.cancel()
