"""Choosing an executor: NumPy until compiling would repay itself."""

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from factorgraph.engine import sharing
from factorgraph.engine.catalogue import Listing
from factorgraph.engine.interpreter import Interpreter
from factorgraph.engine.program import Edge, Program, Send, walk
from factorgraph.engine.tracing.trace import TraceError
from factorgraph.engine.tree import Tree
from factorgraph.engine.user_code.call_sites import DisagreementError
from factorgraph.engine.workspace import Layout, Workspace
from factorgraph.errors import ScheduleError

if TYPE_CHECKING:
    from factorgraph.engine.native.kernel import Kernel

#: Runs of more messages than this take NumPy about as long as a compile.
MANY_SENDS = 3000
#: Runs of more than this take as long as loading a kernel from disk; the second, LLVM included.
FEW_SENDS, SOME_SENDS = 100, 700
#: A program is compiled once one graph's runs in NumPy have taken this long: more may come.
PATIENCE_SECONDS = 0.02
#: Or once, for all the graphs that share it, each written send has been made about this often.
#: Compiling takes several times that, and both grow with the program.
PATIENCE_PASSES = 30
#: Beyond this many written sends a program stays in NumPy, since compile time grows with them.
LONGEST_COMPILED = 600
#: The least work that repays starting a thread.
THREAD_SECONDS = 5e-4
#: How often a program is compiled again because one of its functions has disagreed.
MOST_DISAGREEMENTS = 16


class Runner:
    """Runs one program on any number of workspaces, from any number of threads.

    `independent` names a dimension whose loops may be cut up among threads: no iteration reads what
    another wrote, and sums across them are not read within the program.
    """

    def __init__(self, program: Program, independent: str | None = None) -> None:
        self.program, self.independent = program, independent
        self.layout = Layout(program.edges)
        self._nests = [around for step, around in walk(program.steps) if isinstance(step, Send)]
        # A source may say how many ordinary messages one of its own costs in NumPy.
        self._efforts = [getattr(send.source, "effort", 1) for send in program.sends]
        self._spent, self._disagreements = 0.0, 0
        self._kernel: Kernel | None = None
        self._refusal: str | None = None
        self._lock = threading.Lock()
        self._sought, self._graph = False, 0
        #: The messages that NumPy has sent, if graphs share the program, and the passes to allow.
        self._sent, self._passes = 0, PATIENCE_PASSES

    @property
    def compiled(self) -> bool:
        """Whether the program has its kernel."""
        return self._kernel is not None

    def expect_many_runs(self) -> None:
        """Compile a shared program at its second run, however short the first was."""
        self._passes = 0

    def serve(self, graph: int) -> None:
        """Say, by a positive number, which of the graphs that share the program is running it."""
        if graph != self._graph:
            self._graph, self._spent = graph, 0.0

    def hurry(self) -> None:
        """Compile now, unless the program is one that stays in NumPy."""
        if not self.program.untraced and len(self._nests) <= LONGEST_COMPILED:
            with contextlib.suppress(TraceError):
                self.kernel()

    def at_hand(self, sends: int) -> bool:
        """Tell whether there is a kernel, and look once for one that so many sends would repay.

        Nothing is traced or compiled for that.
        """
        least = FEW_SENDS if "llvmlite.binding" in sys.modules else SOME_SENDS
        if self._kernel is None and not self._sought and sends > least:
            self._sought = True
            if entry := self._listing.read():
                from factorgraph.engine.native.kernel import Kernel

                self._kernel = Kernel.listed(entry)
        return self._kernel is not None

    @functools.cached_property
    def _listing(self) -> Listing:
        return Listing(self.program)

    def workspace(
        self, sizes: Mapping[str, int], given: Mapping[Edge, Tree] | None = None
    ) -> Workspace:
        """Allocate the arrays for one run; see `Workspace`."""
        return Workspace(self.layout, sizes, given)

    def kernel(self) -> "Kernel":
        """Return the compiled program. Raises `TraceError` where a rule cannot be traced."""
        with self._lock:
            if self._refusal is not None:
                raise TraceError(self._refusal)
            if self._kernel is None:
                from factorgraph.engine.native.kernel import Kernel

                self._kernel = Kernel.of(self.program, self._listing)
            return self._kernel

    def run(self, workspace: Workspace, compiled: bool | None = None) -> bool:
        """Run the whole program, and tell whether that was done by compiled code.

        `compiled` forces an executor; by default it is chosen by the amount of work.
        """
        compiles = compiled or (compiled is None and self._repays(workspace))
        while compiles:
            start = []
            try:
                kernel = self._kernel or self.kernel()
                if kernel.sites:
                    start = workspace.starting(self.program.written)
                self._run_compiled(kernel, workspace)
                return True
            except TraceError as error:
                for array, held in start:
                    array[...] = held
                compiles = self.recover(error, compiled)
        began = time.perf_counter()
        Interpreter(self.program, workspace).run()
        self._spent += time.perf_counter() - began
        self._sent += self._sends(workspace) if self._graph else 0
        return False

    def recover(self, error: TraceError, compiled: bool | None) -> bool:
        """Tell whether to compile again, with a function that has disagreed now called back.

        Otherwise the program stays in NumPy, which raises if the caller has insisted on compiling.
        """
        if isinstance(error, DisagreementError):
            self._disagreements += 1
            if self._disagreements <= MOST_DISAGREEMENTS and error.mend():
                self._kernel = None
                return True
            self.program.untraced[error.send] = error.reason
            self._kernel, self._refusal = None, str(error)
        if compiled:
            raise ScheduleError(f"{error}. Leave out compiled=True.") from error
        return False

    def _run_compiled(self, kernel: "Kernel", workspace: Workspace) -> None:
        call, dim, count = kernel.prepare(workspace), self.independent, 1
        if dim is not None and not (workspace.spans or kernel.calls_back):
            seconds = min(kernel.pace, 1e-4) * call.iterations
            count = min(sharing.threads(), workspace.sizes[dim], int(seconds / THREAD_SECONDS))
        if dim is None or count < 2:
            kernel.run([call])
            return
        shares = sharing.Shares(self.program, self.layout, workspace, dim, count)
        kernel.run([kernel.prepare(part) for part in shares.parts])
        shares.gather()

    def _repays(self, workspace: Workspace) -> bool:
        if self._kernel is not None:
            return True
        if self.program.untraced or len(self._nests) > LONGEST_COMPILED:
            return False
        waited = self._spent > PATIENCE_SECONDS or self._sent > self._passes * len(self._nests)
        sends = self._sends(workspace)
        return sends > MANY_SENDS or waited or self.at_hand(sends)

    def _sends(self, workspace: Workspace) -> int:
        turns = (math.prod(len(workspace.span(loop)) for loop in nest) for nest in self._nests)
        return sum(count * effort for count, effort in zip(turns, self._efforts, strict=True))
