"""Tracing a whole program, and dropping what no stored message needs."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from factorgraph.engine import tree
from factorgraph.engine.memoising import memoise, set_up_once
from factorgraph.engine.program import (
    Access,
    Edge,
    Index,
    Loop,
    Map,
    Program,
    Repeat,
    Send,
    Shift,
    Step,
    walk,
)
from factorgraph.engine.tracing import trace
from factorgraph.engine.tracing.functions import lift
from factorgraph.engine.tracing.trace import RECORDER, Recorder, Scope, TraceError, TraceNode
from factorgraph.engine.tracing.traced import Traced, node_of
from factorgraph.engine.tree import Array, Spec, Tree
from factorgraph.engine.user_code.pinning import Session

#: A message of up to this many elements is copied when read; a larger one only if it must be.
COPIED = 96


class Recording:
    """A program as a tree of scopes of array operations.

    Attributes
    ----------
    root
        The outermost scope.
    slots
        What the kernel is told at run time, in order: ``("array", edge, leaf)``,
        ``("size", dim)``, ``("start", loop)``, ``("stop", loop)``, ``("recall",)``,
        ``("numbers",)`` or ``("log",)``.
    numbers, sites
        The constants of users' functions, end to end, and the calls of those; see `Recorder`.
    users
        For each live operation, the operations that read it (None for a scope's result).
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._loops: list[tuple[Loop, Scope]] = []
        self._held: dict[Edge, Tree] = {}
        #: The messages read or written since the last loop began or ended, while they still stand.
        self._fresh: dict[Edge, dict[Access, list[TraceNode]]] = defaultdict(dict)
        self._recorder = Recorder()
        self.root = self._recorder.scopes[0]
        token = RECORDER.set(self._recorder)
        try:
            with np.errstate(all="ignore"):  # constants fold in NumPy, infinities among them
                self._steps(program.steps)
        finally:
            RECORDER.reset(token)
        recall = self._recorder.slot("recall") if program.recurring else None
        self.slots, self.sites = list(self._recorder.slots), self._recorder.sites
        self.numbers = np.frombuffer(b"".join(self._recorder.numbers))
        self.users: dict[TraceNode, list[TraceNode | None]] = defaultdict(list)
        self._branches: dict[Scope, Scope] = {}
        self._prune(self.root)
        constants = () if recall is None else set_up_once(self.root, self.slots, recall)
        # A run that a user's function spoils must leave nothing behind.
        memoise(self.root, () if self.sites else constants)

    @classmethod
    def of(cls, program: Program) -> "Recording":
        """Record a program, within one session so that each pin is compared once."""
        with Session():
            return cls(program)

    def fingerprint(self) -> str:
        """Return a digest of every operation: it changes with any rule, shape or structure."""
        digest, numbers = hashlib.sha256(), defaultdict[TraceNode, int]()
        numbers.default_factory = numbers.__len__

        def visit(scope: Scope) -> None:
            digest.update(repr([(numbers[x], x.shape, x.kind) for x in scope.arguments]).encode())
            for node in scope.nodes:
                args = [numbers[arg] for arg in node.args]
                line = (numbers[node], node.op, args, node.shape, node.kind, node.attrs)
                digest.update(repr(line).encode())
                for block in node.blocks:
                    visit(block)
            digest.update(repr([numbers[node] for node in scope.results]).encode())

        visit(self.root)
        return digest.hexdigest()

    def _steps(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Loop):
                self._loop(step)
            else:
                self._send(step)

    def _loop(self, loop: Loop) -> None:
        bounds = [self._slot("start", loop), self._slot("stop", loop)]
        outer = dict(self._held)
        self._fresh.clear()
        with self._recorder.inside(sealed=False, rare=loop.rare) as scope:
            scope.arguments = [TraceNode(scope, "argument")]
            self._loops.append((loop, scope))
            self._steps(loop.body)
            if isinstance(loop, Repeat) and loop.until is not None:
                scope.results = [node_of(self._read(loop.until.at()))]
            self._loops.pop()
        self._held = outer
        self._fresh.clear()
        attrs = (loop.reverse, loop.rare)
        trace.place(self._recorder.scopes[-1], "loop", bounds, attrs=attrs).blocks = (scope,)

    def _send(self, send: Send) -> None:
        inputs, known = tree.apply(self._read, send.inputs), len(self._recorder.sites)
        try:
            result = send.rule(*inputs)
            tree.apply(lambda to, value: self._write(to, value, send.add), send.output, result)
        except Exception as error:
            # A rule's real faults show again, with its own traceback, when NumPy runs it.
            self._program.untraced[send] = str(error.__cause__ or error)
            raise TraceError(f"{send.label} cannot be compiled: {error}") from error
        for site in self._recorder.sites[known:]:
            site.send = send

    def _read(self, access: Access | Index) -> Tree:
        if isinstance(access, Index):
            return self._index(access.dim)
        edge = access.edge
        if edge.local:
            return self._held[edge]
        if access in self._fresh[edge]:
            return tree.rebuild(edge.like, map(Traced, self._fresh[edge][access]))
        found = []
        for i, spec in enumerate(tree.leaves(edge.like)):
            row = self._row(access, spec)
            args = (self._slot("array", edge, i), row)
            if edge in self._program.written or row.shape:
                shape = row.shape or spec.shape
                large = math.prod(spec.shape) > COPIED and not self._overwritten(access)
                node = trace.place(
                    self._turn(row), "window" if large else "load", args, shape, spec.dtype
                )
            else:
                node = trace.record("window", args, spec.shape, spec.dtype)
            found.append(node)
        self._remember(access, found)
        return tree.rebuild(edge.like, map(Traced, found))

    def _remember(self, access: Access, nodes: list[TraceNode]) -> None:
        """Give later readers of a message the same nodes, so that their work on it is done once."""
        if not any(isinstance(at, Access) for at in access.positions):
            self._fresh[access.edge][access] = nodes

    def _overwritten(self, access: Access) -> bool:
        """Tell whether the iteration that reads a message may also write where it lies."""
        scans = [loop for loop, _ in self._loops if not isinstance(loop, Map)]
        steps = scans[-1].body if scans else self._program.steps
        sends = [step for step, _ in walk(steps) if isinstance(step, Send)]
        writes = [to for send in sends for to in send.writes if to.edge is access.edge]
        return not all(scans and _apart(access, to, scans[-1].dim) for to in writes)

    def _write(self, access: Access, message: Tree, add: bool) -> None:
        edge = access.edge
        if edge.local:
            self._held[edge] = message
            return
        stored = []
        pairs = zip(tree.leaves(edge.like), tree.leaves(message, edge.like), strict=True)
        for i, (spec, leaf) in enumerate(pairs):
            row = self._row(access, spec)
            value = trace.broadcast(trace.cast(node_of(leaf), spec.dtype), row.shape or spec.shape)
            scope = self._recorder.scopes[-1] if add else self._turn(row)
            if value.scope.depth > scope.depth:
                raise TraceError(f"{edge} is shared along a map, but its message varies along it")
            how = "add" if add else "if changed" if spec.mostly_zero else None
            trace.place(scope, "store", (self._slot("array", edge, i), row, value), attrs=how)
            stored.append(value)
        self._fresh.pop(edge, None)
        if not add:
            self._remember(access, stored)

    def _turn(self, row: TraceNode) -> Scope:
        """Return the scope in which a changing message is read or written.

        That is inside every scan, and outside any map that its position does not depend on.
        """
        for loop, scope in reversed(self._loops):
            if not isinstance(loop, Map) or row.scope.depth >= scope.depth:
                return scope
        return self.root

    def _row(self, access: Access, spec: Spec) -> TraceNode:
        row: Array = None
        for dim, at in zip(access.edge.dims, access.positions, strict=True):
            if dim in spec.shared:
                continue
            size = Traced(self._slot("size", dim))
            if isinstance(at, Shift):
                place = self._index(at.of or dim) + at.by
            elif isinstance(at, Access):
                place = self._read(at)
            else:
                place = lift(at) if at >= 0 else size + at
            if ring := access.edge.ring.get(dim):
                place, size = place % ring, lift(ring)
            else:
                place = place.clip(0, size - 1)  # a faulty schedule must not leave its arrays
            row = place if row is None else row * size + place
        if row is not None and row.shape and spec.shape:
            raise TraceError(f"{access.edge} holds arrays, so it takes one position at a time")
        return node_of(0 if row is None else row)

    def _index(self, dim: str) -> Traced:
        return next(Traced(s.arguments[0]) for loop, s in reversed(self._loops) if loop.dim == dim)

    def _slot(self, *what: Hashable) -> TraceNode:
        return trace.record("slot", (), (), int, self._recorder.slot(*what))

    def _prune(self, scope: Scope) -> None:
        for node in scope.results:
            self.users[node].append(None)
        live = []
        for node in reversed(scope.nodes):
            if node.op not in ("store", "loop") and node not in self.users:
                continue
            if not self._sink(node):
                live.append(node)
            for arg in node.args:
                self.users[arg].append(node)
            if node.op == "cond":
                self._drop_unused_results(node)
            for block in node.blocks:
                self._prune(block)
                if node.op == "cond":
                    self._branches[block] = scope
        scope.nodes = live[::-1]

    def _sink(self, node: TraceNode) -> bool:
        """Move an operation into the one branch that reads it, so that it runs only then."""
        if node.blocks or node.op in ("load", "store", "result", "slot", "steady", "audit"):
            return False
        branch, *others = {user.scope if user else None for user in self.users[node]}
        if others or branch is None or self._branches.get(branch) is not node.scope:
            return False
        node.scope = branch
        branch.nodes.insert(0, node)
        return True

    def _drop_unused_results(self, branch: TraceNode) -> None:
        wanted = [user for user in reversed(self.users[branch]) if user is not None]
        for block in branch.blocks:
            block.results = [block.results[user.attrs] for user in wanted]
        for i, user in enumerate(wanted):
            user.attrs = i


def _apart(one: Access, other: Access, dim: str) -> bool:
    """Tell whether two messages of an edge are surely at different positions along `dim`."""
    if dim not in one.edge.dims or any(dim in spec.shared for spec in tree.leaves(one.edge.like)):
        return False
    a, b = (access.positions[one.edge.dims.index(dim)] for access in (one, other))
    if not (isinstance(a, Shift) and isinstance(b, Shift)) or a.of or b.of:
        return False
    return (a.by - b.by) % one.edge.ring.get(dim, 2**62) != 0
