"""Nested containers of arrays: the form in which rules take and return messages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

#: A NumPy array, or its stand-in while a rule is being traced.
Array: TypeAlias = Any
#: An array, None, or a tuple, list, dict or `Record` of trees.
Tree: TypeAlias = Any


@dataclass(frozen=True)
class Spec:
    """The shape and type (float, int or bool) of an array that does not exist yet.

    Along the dimensions of its edge that are listed in `shared`, one copy serves every position.
    One that is `mostly_zero` is stored only if it differs from what is there, so that untouched
    pages of zeros take no memory.
    """

    shape: tuple[int, ...] = ()
    dtype: type = float
    shared: tuple[str, ...] = ()
    mostly_zero: bool = False


class Record:
    """Base of messages: the attributes named in `arrays` hold trees, and the rest are labels."""

    arrays: ClassVar[tuple[str, ...]] = ()


def apply(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Return `tree` with `function` applied to each leaf, and to the same leaf of `others`."""
    if not others or tree is None:
        return _mapped(function, tree)
    groups = zip(*[leaves(each, tree) for each in others], strict=True)
    return _mapped(lambda leaf: function(leaf, *next(groups)), tree)


def _mapped(function: Callable[[Any], Any], tree: Tree) -> Tree:
    # Plain loops, since each comprehension costs a call and every message comes this way.
    of = type(tree)
    form = _FORMS.get(of) or _form(of)
    if form == "leaf":
        return function(tree)
    if form == "none":
        return None
    if form == "record":
        clone = object.__new__(of)
        fields = clone.__dict__
        fields.update(tree.__dict__)
        for name in tree.arrays:
            fields[name] = _mapped(function, getattr(tree, name))
        return clone
    if form == "dict":
        found = {}
        for key, part in tree.items():
            found[key] = _mapped(function, part)
        return found
    items = []
    for part in tree:
        items.append(_mapped(function, part))
    return tuple.__new__(of, items) if form == "named" else of(items)


_FORMS: dict[type, str] = {type(None): "none"}


def _form(of: type) -> str:
    """Classify a type once: `apply` is on the path of every call."""
    bases = {Record: "record", dict: "dict", list: "sequence", tuple: "sequence"}
    found = next((form for base, form in bases.items() if issubclass(of, base)), "leaf")
    _FORMS[of] = "named" if found == "sequence" and hasattr(of, "_fields") else found
    return _FORMS[of]


def leaves(tree: Tree, like: Tree = None) -> list[Any]:
    """Return the leaves of a tree, in the order of the tree `like` where that is given."""
    found: list[Any] = []
    _gather(found, tree, tree if like is None else like)
    return found


def _gather(found: list[Any], tree: Tree, like: Tree) -> None:
    form = _FORMS.get(type(like)) or _form(type(like))
    if form == "leaf":
        found.append(tree)
    elif form == "record":
        for name in like.arrays:
            _gather(found, getattr(tree, name), getattr(like, name))
    elif form == "dict":
        for key, part in like.items():
            _gather(found, tree[key], part)
    elif form != "none":
        for part, its_like in zip(tree, like, strict=True):
            _gather(found, part, its_like)


def named(tree: Tree, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each leaf with its path: the fields, keys and indices that lead to it."""
    form = _FORMS.get(type(tree)) or _form(type(tree))
    if form == "leaf":
        yield path, tree
    elif form == "record":
        yield from named({name: getattr(tree, name) for name in tree.arrays}, path)
    elif form != "none":
        keys = tree if form == "dict" else tree._fields if form == "named" else range(len(tree))
        for key, part in zip(keys, tree.values() if form == "dict" else tree, strict=True):
            yield from named(part, (*path, str(key)))


def rebuild(like: Tree, new_leaves: Iterable[Any]) -> Tree:
    """Return a tree shaped as `like` that holds `new_leaves`."""
    supply = iter(new_leaves)
    return _mapped(lambda _: next(supply), like)


def where(test: Array, new: Tree, old: Tree) -> Tree:
    """Return `new` where a test holds, and else `old`. The test's axes lead those of `old`."""

    def one(x: Array, y: Array) -> Array:
        return np.where(test[(..., *(None,) * (len(y.shape) - len(test.shape)))], x, y)

    return apply(one, new, old)


def kind(dtype: Any) -> type:
    """Return float, int or bool: the type in which the engine holds a NumPy dtype."""
    return {"f": float, "i": int, "u": int, "b": bool}[np.dtype(dtype).kind]


def spec_of(tree: Tree) -> Tree:
    """Return the `Spec` of every array in a tree."""
    return apply(lambda leaf: Spec(np.shape(leaf), kind(np.asarray(leaf).dtype)), tree)
