"""A place in a run that can move either way: by undoing recent sends, or by running again."""

import contextlib
import copy
import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from factorgraph.data.problem import Problem
from factorgraph.engine import tree
from factorgraph.engine.interpreter import Frame, Interpreter
from factorgraph.engine.program import Access, Edge, Loop, Program, Send, walk
from factorgraph.engine.runner import FEW_SENDS, MANY_SENDS
from factorgraph.engine.tree import Tree
from factorgraph.engine.workspace import Workspace
from factorgraph.families import family_of
from factorgraph.stepping.fast_forward import FastForward, Watch
from factorgraph.stepping.messages import Message
from factorgraph.stepping.sites import AFTER, Address, Site, SiteIndex, turn

#: How many of the latest sends can be undone, and the most memory that they may hold.
UNDO_SENDS, UNDO_BYTES = 2000, 2**27
#: What a written edge starts with is kept for running again, up to this size.
KEPT_BYTES = 2**24
#: After running again from the start, about this many sends can be undone.
REPLAYED_SENDS = 150

#: Takes the rule of one send at one address, and gives the rule to use there.
Patch = Callable[[Callable[..., Tree], "Cursor"], Callable[..., Tree]]


class Sent(NamedTuple):
    """One message that was sent: what the rule took and gave, and the same by edge."""

    site: Site
    address: Address
    position: dict[str, int]
    inputs: Tree
    result: Tree
    reads: list[Message]
    writes: list[Message]


class Edit(NamedTuple):
    """A replaced message: the step, its new values, and every rule that must change for it."""

    sent: Sent
    changes: dict[str, Any]
    patches: dict[Address, Patch]


class _Undo(NamedTuple):
    sent: Sent
    at: Address
    frames: list[Frame]
    held: dict[Edge, Tree]
    cells: list[tuple[np.ndarray, Any, np.ndarray]]
    nbytes: int


class Cursor(Interpreter):
    """An interpreter that runs long stretches at compiled speed, and can go back.

    Attributes
    ----------
    binding
        The `schedules.base.Binding` whose program it runs.
    at
        Every message up to this address has been sent, and no later one.
    edits
        The replaced messages, in order. Going back past one forgets it.
    """

    def __init__(self, binding: Any, problem: Problem, compiled: bool | None) -> None:
        super().__init__(binding.program, binding.load(problem))
        # Loading again could give another random start, so keep all but the room for long results.
        arrays, written = self.workspace.arrays, self.program.written
        kept = {e: x for e, x in arrays.items() if e not in written or _nbytes(x) < KEPT_BYTES}
        self._first = _copied(kept, self.program)
        self.binding, self.problem, self.compiled = binding, problem, compiled
        self.sites = SiteIndex(self.program, self.workspace)
        self.at: Address = ()
        self.edits: list[Edit] = []
        self._log: deque[_Undo] = deque()
        self._logged = 0
        self._costs: dict[Loop, int] = {}
        self._trying = False

    def loaded(self) -> Workspace:
        """Return a new workspace, as it was before the first message."""
        workspace = self.binding.load(self.problem)
        workspace.arrays.update(_copied(self._first, self.program))
        return workspace

    def next_address(self) -> Address | None:
        """Return the address of the next message, or None at the end."""
        if self.upcoming() is None:
            return None
        found: list[float] = []
        for outer, inner in zip(self.frames, self.frames[1:], strict=False):
            found += [outer.step - 1, turn(inner.loop, inner.iteration)]  # type: ignore[arg-type]
        return (*found, self.frames[-1].step)

    def send(self) -> Sent | None:
        """Send the next message in NumPy."""
        address = self.next_address()
        if address is None:
            return None
        site, position = self.sites[address], self.position
        send = site.send
        frames, held = list(self.frames), {a.edge: self.held.get(a.edge) for a in send.writes}
        stored = [access for access in send.writes if not access.edge.local]
        cells = [(x, i, np.array(x[i])) for access in stored for x, i in self._cells(access)]
        for edit in self.edits:
            if address in edit.patches:
                send = dataclasses.replace(send, rule=edit.patches[address](send.rule, self))
        inputs, result = self.execute(send)
        reads = [self.message(a, value) for a, value in by_edge(send.inputs, inputs)]
        writes = [self.message(a, _spread(a, value)) for a, value in by_edge(send.output, result)]
        sent = Sent(site, address, position, inputs, result, reads, writes)
        copied = [m.value for m in (*writes, *reads) if m.edge in self.program.written]
        nbytes = sum(cell[2].nbytes for cell in cells) + _nbytes(copied)
        self._log.append(_Undo(sent, self.at, frames, held, cells, nbytes))
        self.at, self._logged = address, self._logged + nbytes
        while not self._trying and len(self._log) > 2 and self._overfull():
            self._logged -= self._log.popleft().nbytes
        return sent

    def message(self, access: Access, value: Tree, place: dict[str, Any] | None = None) -> Message:
        """Return a message with its place and its family."""
        edge = access.edge
        place = {**(self.position if place is None else place), **self.sites.only_position(edge)}
        place |= zip(edge.dims, self.locate(access), strict=True)
        family = family_of(edge, place).in_run(self.problem.axes, self.workspace, place)
        if other := self.sites.against(edge):
            family = family.given(self.read(Access(other, access.positions)))
        return Message(edge, value, place, family, self.problem)

    def advance(self, goal: Address, watch: Watch | None = None) -> Sent | None:
        """Send every message up to an address. With `watch`, return the first that meets it."""
        return self._advance(goal, watch, 2)

    def rewind(self, goal: Address) -> None:
        """Take back every message after an address."""
        if self._log and self._log[0].at <= goal:
            while self.at > goal:
                self._undo()
        elif self.at > goal:
            self.replay(goal)
        self.edits = [edit for edit in self.edits if edit.sent.address <= self.at]

    def latest(self) -> Sent | None:
        """Return the last message sent, running again to find it after a compiled stretch."""
        while not self._log and self.at:
            before = self.at
            self.replay(before)
            if self.at == before:
                break
        return self._log[-1].sent if self._log else None

    def search(self, wanted: Callable[[Sent], bool], address: Address) -> Sent | None:
        """Return the latest wanted message among the `UNDO_SENDS` up to an earlier address."""
        log = self._log
        found = next((undo.sent for undo in reversed(log) if wanted(undo.sent)), None)
        whole = log and (not log[0].at or (len(log) >= UNDO_SENDS and self.at == address))
        if (found or whole) and self.at >= address:
            return found
        twin = copy.copy(self)
        twin.replay(address, UNDO_SENDS)
        return next((undo.sent for undo in reversed(twin._log) if wanted(undo.sent)), None)

    def recall(self, address: Address) -> Sent | None:
        """Return the last message sent up to an earlier address, leaving the cursor as it is."""
        if self._log and self._log[0].sent.address <= address:
            return next(u.sent for u in reversed(self._log) if u.sent.address <= address)
        twin = copy.copy(self)
        twin.replay(address)
        return twin.latest()

    def finish(self) -> None:
        """Send the rest. The arrays may then be handed out: going back will not touch them."""
        if self.at == () and not self.edits:
            with self._unlogged():
                self.binding.runner.run(self.workspace, self.compiled)
            self.frames = [Frame(None, 0, len(self.program.steps))]
        else:
            self.advance((AFTER,))
        self.at, self._log, self._logged = (AFTER,), deque(), 0

    def restarted(self) -> "Cursor":
        """Return another cursor at the start of the run, with the same edits."""
        twin = copy.copy(self)
        twin.replay(())
        return twin

    def fork(self) -> "Cursor":
        """Return a cursor at the same place, with its own copy of all that changes."""
        twin = copy.copy(self)
        twin.workspace = workspace = copy.copy(self.workspace)
        workspace.spans, workspace.arrays = (
            {**workspace.spans},
            _copied(workspace.arrays, self.program),
        )
        twin.frames, twin.held, twin._log, twin._logged = [*self.frames], {**self.held}, deque(), 0
        return twin

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Undo, on leaving, the few sends made inside; `jump` may be used there."""
        count, frames, at = len(self._log), list(self.frames), self.at
        self._trying = True
        try:
            yield
        finally:
            while len(self._log) > count:
                self._undo()
            self.frames, self.at, self._trying = frames, at, False

    def jump(self, address: Address, past: bool = False) -> None:
        """Move to just before a message, or just `past` it, without sending those on the way."""
        site = self.sites[address]
        loops = (None, *site.loops)
        indices = [0, *(int(turn(*pair)) for pair in zip(site.loops, address[1::2], strict=True))]
        steps = [place + 1 for place in site.places[:-1]] + [site.places[-1] + past]
        self.frames = list(map(Frame, loops, indices, steps))

    def _advance(self, goal: Address, watch: Watch | None, margin: int) -> Sent | None:
        closely: Address = ()
        while (address := self.next_address()) is not None and address <= goal:
            met = (
                None if self._trying else self._fast_forward(address, goal, watch, margin, closely)
            )
            if met:  # it ran past the message, so come up to its turn again
                self.replay(met, 2)
                closely = met
            elif met is None:
                sent = self.send()
                assert sent is not None
                if watch and watch.met(sent.site.send, sent.inputs, sent.result):
                    return sent
        return None

    def _fast_forward(
        self, address: Address, goal: Address, watch: Watch | None, margin: int, closely: Address
    ) -> Address | None:
        """Run whole turns of a loop at once, if that is worth it, short of the last `margin` sends.

        Return None if it is not, or else the turn in which `watch` was met, if there was one.
        """
        if self.compiled is False:
            return None
        patched = (at for edit in self.edits for at in edit.patches if at >= address)
        goal, loops = min([goal, *patched]), self.sites[address].loops
        for depth, loop in enumerate(loops):
            prefix, now = address[: 2 * depth + 1], address[2 * depth + 1]
            if (*prefix, now) in (self.at[: len(prefix) + 1], closely):
                continue
            span, cost = self.workspace.span(loop), self._cost(loop)
            stop = turn(loop, span[0 if loop.reverse else -1]) + 1
            if goal[: len(prefix)] == prefix:
                stop = min(stop, goal[len(prefix)])
            count = int(stop - now) - -(-margin // cost)
            # The kernel serves every later move through this loop, so the whole loop repays it.
            repays = count * cost > FEW_SENDS and len(span) * cost > MANY_SENDS
            if count < 1 or not (repays or self.compiled):
                continue
            ends = sorted(int(turn(loop, now + k)) for k in (0, count - 1))
            with self._unlogged():
                landing = FastForward.of(self.program, loops[: depth + 1], self.held, watch).run(
                    self.workspace,
                    self.held,
                    [frame.iteration for frame in self.frames[1 : depth + 1]],
                    range(ends[0], ends[1] + 1),
                    watch.level if watch else 0.0,
                    self.compiled,
                )
            del self.frames[depth + 1 :]
            if not landing.ended:
                self.frames.append(Frame(loop, landing.index + int(turn(loop, 1)), 0))
            last = (*prefix, turn(loop, landing.index))
            self.at, self._log, self._logged = (*last, AFTER), deque(), 0
            return last if landing.met else ()
        return None

    @contextlib.contextmanager
    def _unlogged(self) -> Iterator[None]:
        """Come back here if sends that cannot be undone are cut short, as by Ctrl-C."""
        try:
            yield
        except BaseException:
            at, self.compiled, compiled = self.at, None, self.compiled
            self.replay(at)
            self.compiled = compiled
            raise

    def _cost(self, loop: Loop) -> int:
        """Return at most how many messages one turn of a loop sends, and at least one."""
        if loop not in self._costs:
            nests = (around for step, around in walk(loop.body) if isinstance(step, Send))
            total = sum(math.prod(len(self.sites.spans[each]) for each in n) for n in nests)
            self._costs[loop] = max(total, 1)
        return self._costs[loop]

    def replay(self, goal: Address, margin: int = REPLAYED_SENDS) -> None:
        """Run again from the start, on new arrays, up to an address. The edits stay."""
        del self.workspace  # which frees the old arrays before there are new ones
        self.workspace = self.loaded()
        self.frames, self.held = [Frame(None, 0, 0)], {}
        self.at, self._log, self._logged = (), deque(), 0
        self._advance(goal, None, margin)

    def _undo(self) -> None:
        undo = self._log.pop()
        for array, index, old in reversed(undo.cells):
            array[index] = old
        self.held.update({edge: old for edge, old in undo.held.items() if edge.local})
        self.at, self.frames, self._logged = undo.at, undo.frames, self._logged - undo.nbytes

    def _overfull(self) -> bool:
        return len(self._log) > UNDO_SENDS or self._logged > UNDO_BYTES


def by_edge(accesses: Tree, values: Tree) -> list[tuple[Access, Tree]]:
    """Pair each access in a send's inputs or output with its message."""
    found: list[tuple[Any, Tree]] = []
    tree.apply(lambda *pair: found.append(pair), accesses, values)
    return [pair for pair in found if isinstance(pair[0], Access)]


def _copied(arrays: Mapping[Edge, list[Any]], program: Program) -> dict[Edge, list[Any]]:
    """Return the arrays of edges, with copies of those that the program writes."""
    return {
        edge: [x.copy() for x in own] if edge in program.written else own
        for edge, own in arrays.items()
    }


def _spread(access: Access, message: Tree) -> Tree:
    """Return a result in the form of its edge, to which it may only broadcast."""
    like = access.edge.like
    if like is None:
        return message

    def one(spec: Any, leaf: Any) -> np.ndarray:
        shape = np.broadcast_shapes(spec.shape, np.shape(leaf))
        return np.broadcast_to(np.asarray(leaf, spec.dtype), shape)

    return tree.apply(one, like, message)


def _nbytes(messages: Tree) -> int:
    return sum(x.nbytes for x in tree.leaves(messages) if isinstance(x, np.ndarray | np.generic))
