"""How many threads to use, and sharing the independent iterations of a program out among them."""

import contextlib
import contextvars
import copy
import itertools
import os
import sys
import threading
from collections.abc import Iterator

import numpy as np

from factorgraph.engine.program import Program
from factorgraph.engine.workspace import Layout, Workspace
from factorgraph.errors import ScheduleError

_alone = contextvars.ContextVar("alone", default=False)


def threads() -> int:
    """Return how many threads a run may use: ``$FACTORGRAPH_THREADS``, or one a core.

    A Dask task keeps to its own thread, since Dask has given the other cores to other tasks.
    """
    if given := os.environ.get("FACTORGRAPH_THREADS"):
        if not given.strip().isdecimal():
            raise ScheduleError(f"FACTORGRAPH_THREADS must be a whole number, not {given!r}.")
        return max(int(given), 1)
    if _alone.get() or in_dask_worker():
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Keep the runs of this thread to it, for a task of a scheduler that has threads of its own."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


class _BlasLimit(contextlib.ContextDecorator):
    """Keeps BLAS to one thread for as long as any caller is inside: its limit is the process's.

    NumPy and SciPy each have a pool of threads. Over many small calls those fight for the cores,
    with each other and with any other program, and can take several times as long as one thread.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0

    def __enter__(self) -> None:
        import scipy.linalg  # noqa: F401  (only a library that is loaded can be limited)
        from threadpoolctl import threadpool_limits

        with self._lock:
            if not self._inside:
                self._limits = threadpool_limits(1, "blas")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limits.restore_original_limits()


one_blas_thread = _BlasLimit()


def in_dask_worker() -> bool:
    """Tell whether this thread runs a task for a worker of a Dask cluster."""
    if "distributed" not in sys.modules:
        return False
    try:
        return sys.modules["distributed"].get_worker() is not None
    except ValueError:
        return False


class Shares:
    """Workspaces that each cover a part of `dim`, with their own copy of what they would share."""

    def __init__(
        self, program: Program, layout: Layout, workspace: Workspace, dim: str, count: int
    ) -> None:
        added = {access.edge for send in program.sends if send.add for access in send.writes}
        common = [
            (edge, i)
            for edge in program.written
            for i, spec in enumerate(layout.specs.get(edge, ()))
            if dim not in edge.dims or dim in spec.shared
        ]
        self._sums = [(edge, i) for edge, i in common if edge in added]
        self.parts: list[Workspace] = []
        cuts = [workspace.sizes[dim] * i // count for i in range(count + 1)]
        for start, stop in itertools.pairwise(cuts):
            part = copy.copy(workspace)
            part.spans = {loop: range(start, stop) for loop in program.loops if loop.dim == dim}
            part.arrays = {edge: list(arrays) for edge, arrays in workspace.arrays.items()}
            for edge, i in common if start else ():
                fresh = np.empty_like if edge.fill is None else np.copy
                own = np.zeros_like if edge in added else fresh
                part.arrays[edge][i] = own(workspace.arrays[edge][i])
            self.parts.append(part)

    def gather(self) -> None:
        """Add what the parts have summed into the workspace that they came from."""
        first, *others = self.parts
        for part, (edge, i) in itertools.product(others, self._sums):
            first.arrays[edge][i] += part.arrays[edge][i]
