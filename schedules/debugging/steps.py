"""One message that was sent, as a person reads it."""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from factorgraph.engine.program import Edge
from factorgraph.errors import ScheduleError, abridged
from factorgraph.schedules.debugging.titles import Heading, Titles, is_bookkeeping
from factorgraph.stepping.cursor import Cursor, Sent
from factorgraph.stepping.messages import Message

if TYPE_CHECKING:
    import xarray as xr

#: An array of more numbers than this prints with its middle left out.
MOST_PRINTED = 64
#: What a file keeps of a step, besides its heading.
_SAVED = (
    *("edge", "rule", "position", "place", "number", "replaced", "bookkeeping"),
    *("message", "inputs", "outputs", "before"),
)


class Step:
    """One message: its rule, its inputs and its result. Later steps do not change it.

    One from a file has its names and messages, but no `source`, `function` or `links`.

    Attributes
    ----------
    edge
        The name of the edge that the message is on.
    rule
        What the rule does, in a few words; `function` is the code.
    source
        The factor or variable that sends it, if any one does.
    position
        The index of each loop around it, such as ``{"time": 3}``.
    number
        Its line in the printed schedule.
    sender, receiver
        Its two ends, in the user's words. Many messages sent side by side list their members.
    pass_name
        The pass that it belongs to, such as ``"forward"`` or ``"iteration 3"``; perhaps empty.
    where
        The rest of its position, with the data's labels.
    title
        All of that in one line. No other step of the run has the same.
    links
        The edges of the graph that it travels along, as `factorgraph.families.Link`.
    """

    sender = property(lambda self: self._heading.sender)
    receiver = property(lambda self: self._heading.receiver)
    pass_name = property(lambda self: self._heading.pass_name)
    where = property(lambda self: self._heading.where)
    title = property(lambda self: self._heading.title)
    links = property(lambda self: self._heading.links)

    def __init__(self, sent: Sent, cursor: Cursor, asked: Collection[Edge] = ()) -> None:
        self.sent, self._cursor = sent, cursor
        # A rule may write several edges. The step is about the first, unless another was asked for.
        self._which = next((i for i, each in enumerate(sent.writes) if each.edge in asked), 0)
        send = sent.site.send
        self.edge = sent.writes[self._which].edge.name
        self.rule, self.source = send.label, send.source
        self.position, self.number = dict(sent.position), sent.site.number
        #: Whether `Run.replace` gave the message.
        self.replaced = any(edit.sent.address == sent.address for edit in cursor.edits)

    @functools.cached_property
    def bookkeeping(self) -> bool:
        """Whether the step only counts, copies, checks or computes an earlier message again."""
        return is_bookkeeping(self.sent, self._cursor.sites)

    @functools.cached_property
    def place(self) -> dict[str, int]:
        """The `position`, with any one loop over a whole batch as an index for each dimension."""
        return Titles.of(self._cursor).position(self.sent)

    @functools.cached_property
    def message(self) -> "xr.Dataset":
        """The result, labelled."""
        return self.sent.writes[self._which].dataset()

    @functools.cached_property
    def inputs(self) -> "dict[str, xr.Dataset]":
        """The messages, data and coefficients that the rule read, by name."""
        return self._by_name(self.sent.reads)

    @functools.cached_property
    def outputs(self) -> "dict[str, xr.Dataset]":
        """All that the rule wrote, by edge: `message`, and anything else, such as an evidence."""
        return self._by_name(self.sent.writes)

    @property
    def function(self) -> Any:
        """The function that computed the message, for `help` or a breakpoint."""
        function = inspect.unwrap(self.sent.site.send.rule)
        while isinstance(function, functools.partial):
            methods = [arg for arg in function.args if inspect.ismethod(arg)]
            function = methods[0] if methods else function.func
        return function

    @functools.cached_property
    def before(self) -> "xr.Dataset | None":
        """For a collapse, the mixture that went into it."""
        message = self.sent.writes[0]
        found = message.family.before(self.sent.site.send, self.sent.inputs)
        return None if found is None else message.placed(found).assign_attrs(found.attrs)

    def previous(self) -> "xr.Dataset | None":
        """Return the message that this edge had one turn earlier of the innermost loop.

        Where that loop goes through a graph's members, it is their last within 2,000 messages.
        """
        *outer, turn, last = self.sent.address if self.position else (0, 0)
        if self._members(self.sent) is not None:
            return self._last_of_these_members()
        earlier = (*outer, turn - 1, last)
        if self._cursor.sites.nearest(self.sent.site, {}, earlier, False) != earlier:
            return None
        cursor, own, loop = self._cursor, self.sent.writes[self._which], self.sent.site.loops[-1]
        if set(self.position) <= set(own.edge.dims) - set(own.edge.ring):
            place = {**own.place, loop.dim: own.place[loop.dim] + (1 if loop.reverse else -1)}
            access = own.edge.at(place)
            return cursor.message(access, cursor.read(access), place).dataset()
        found = cursor.recall(earlier)
        return found and found.writes[self._which].dataset()

    def plot(self, ax: Any = None) -> Any:
        """Plot the message; for a collapse, over the mixture that it replaced."""
        from factorgraph.plots import plot_message

        before, remark = self.before, "replaced" * self.replaced
        return plot_message(weighted(self.message, before), before, ax, remark=remark)

    def to_saved(self) -> dict[str, Any]:
        """Return what a person reads of the step, without its run."""
        heading = self._heading._replace(links=())._asdict()
        return {**{name: getattr(self, name) for name in _SAVED}, **heading}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> "Step":
        """Return the step that `to_saved` describes."""
        step = object.__new__(cls)
        vars(step).update({name: saved[name] for name in _SAVED})
        step._heading = Heading._make(saved[name] for name in Heading._fields)
        return step

    def __getattr__(self, name: str) -> Any:
        if name in ("sent", "source", "_cursor"):
            raise ScheduleError("A step from a file has no run. Start the run again for this.")
        raise AttributeError(f"A step has no {name!r}.")

    @functools.cached_property
    def _heading(self) -> Heading:
        return Titles.of(self._cursor).heading(self.sent)

    def _members(self, sent: Sent) -> tuple[int, ...] | None:
        message = sent.writes[self._which]
        return message.family.members(message.value)

    def _last_of_these_members(self) -> "xr.Dataset | None":
        sent, own = self.sent, self._members(self.sent)

        def wanted(other: Sent) -> bool:
            earlier = other.site is sent.site and other.address < sent.address
            return earlier and self._members(other) == own

        found = self._cursor.search(wanted, sent.address)
        return found and found.writes[self._which].dataset()

    def _by_name(self, messages: list[Message]) -> "dict[str, xr.Dataset]":
        return {name: each.dataset() for name, each in named(messages, self.position)}

    def __repr__(self) -> str:
        lines = [self.title]
        for kind, messages in (("reads", self.inputs), ("gives", self.outputs)):
            for name, message in messages.items():
                lines += [f"  {kind} {name}", *(f"    {line}" for line in described(message))]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from factorgraph.plots import notebook

        return notebook.step(self)


def named(messages: list[Message], position: Mapping[str, int]) -> list[tuple[str, Message]]:
    """Return some messages of a step under names that differ, and say where any lies elsewhere."""
    found: dict[str, Message] = {}
    for each in messages:
        moved = [
            f"{d}={i}" for d, i in each.place.items() if not np.ndim(i) and position.get(d) != i
        ]
        name = each.edge.name + (f" @ {', '.join(moved)}" if moved else "")
        copies = sum(key == name or key.startswith(f"{name} #") for key in found)
        found[f"{name} #{copies + 1}" if copies else name] = each
    return list(found.items())


def weighted(message: "xr.Dataset", before: "xr.Dataset | None") -> "xr.Dataset":
    """Return a message with, if a mixture went `before` it, the weights of its own components."""
    if before is None:
        return message
    probs, modes = before["probs"], set(message["mean"].dims[:-1])
    if not modes or not modes <= set(probs.dims):
        return message
    return message.assign(probs=probs.sum([d for d in probs.dims if d not in message.dims]))


def described(message: "xr.Dataset") -> list[str]:
    """Return a message as a few lines of text: its axes' labels, then each part."""
    lines = []
    for dim, labels in message.indexes.items():
        twin = str(dim).endswith("_") and str(dim)[:-1] in message.dims
        if not twin and list(labels) != list(range(len(labels))):
            lines.append(f"{dim}: {abridged(labels, 12)}")
    for name, array in message.items():
        dims = [str(dim) for dim in array.dims if not str(dim).startswith(f"{name}_")]
        head = f"{name}({', '.join(dims)}) = " if dims else f"{name} = "
        if array.ndim > 2:  # its rows would start too far to the right
            lines.append(head.rstrip())
            head = "  "
        text = np.array2string(array.values, 100, 4, threshold=MOST_PRINTED, prefix=head)
        lines += [line for line in (head + text).splitlines() if line.strip()]
    return lines
