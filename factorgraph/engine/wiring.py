"""Sends whose arguments are computed from messages: a slice of one, a sum of several."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from factorgraph.engine import tree
from factorgraph.engine.program import Access, Edge, Index, Send, accesses
from factorgraph.engine.tree import Tree

_READ = Access | Index


class Derived:
    """``function(*args)``, for trees of edges, accesses, other `Derived` and plain constants."""

    def __init__(self, function: Callable[..., Tree], *args: Tree) -> None:
        self.function, self.args = function, accesses(args)

    def reads(self) -> list[Access | Index]:
        """Return the messages that the value is computed from."""
        found: list[Access | Index] = []
        for leaf in tree.leaves(self.args):
            if isinstance(leaf, Derived):
                found.extend(leaf.reads())
            elif isinstance(leaf, _READ):
                found.append(leaf)
        return list(dict.fromkeys(found))

    def value(self, messages: dict[Any, Tree]) -> Tree:
        """Return the value, given the message behind each of `reads`."""

        def resolve(leaf: Any) -> Tree:
            if isinstance(leaf, Derived):
                return leaf.value(messages)
            return messages[leaf] if isinstance(leaf, _READ) else leaf

        return self.function(*tree.apply(resolve, self.args))


class _Wired:
    """A rule that takes the messages behind its arguments."""

    __slots__ = ("__wrapped__", "call", "reads")

    def __init__(self, rule: Callable[..., Tree], args: Sequence[Tree]) -> None:
        self.__wrapped__, self.call = rule, Derived(rule, *args)
        self.reads = self.call.reads()

    def __call__(self, *messages: Tree) -> Tree:
        return self.call.value(dict(zip(self.reads, messages, strict=True)))


def wire(
    label: str, rule: Callable[..., Tree], args: Sequence[Tree], output: Tree, **options: Any
) -> Send:
    """Return the `Send` of ``rule(*args)``. Its inputs are the messages behind the args."""
    wired = _Wired(rule, args)
    return Send(label, wired, wired.reads, output, **options)


def arguments(send: Send, inputs: Tree) -> tuple[Tree, ...] | None:
    """Return what the rule of a `wire` is called with, given its inputs; None for another send."""
    wired = inspect.unwrap(send.rule, stop=lambda rule: isinstance(rule, _Wired))
    if not isinstance(wired, _Wired):
        return None
    return _Wired(lambda *found: found, wired.call.args)(*inputs)


class Sender:
    """Base of whatever builds a list of `sends` a message at a time."""

    def __init__(self) -> None:
        self.sends: list[Send] = []

    def send(
        self,
        name: str,
        label: str,
        rule: Callable[..., Tree],
        args: Sequence[Tree],
        view: Any,
        source: Any = None,
    ) -> Edge:
        """Add a send to a new local edge, and return that."""
        edge = Edge(name, view=view)
        self.sends.append(wire(label, rule, args, edge, source=source))
        return edge
