"""An object as a JSON description and a list of numeric arrays.

The description lists `objects` so that each comes after those that it is made of. In a value,
``{"object": i}`` stands for one of them, so what was shared stays shared.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from factorgraph.errors import FileError
from factorgraph.factor import Factor
from factorgraph.storage import catalogue, results
from factorgraph.storage.container import NUMERIC
from factorgraph.storage.forms import FORMS, UFUNCS, join_node, split_node

_PLAIN = (type(None), bool, int, float, str)


class Writer:
    """Describes values. `own` gives some of the user's functions and classes their names."""

    def __init__(self, own: Mapping[str, Any]) -> None:
        self.arrays: list[np.ndarray] = []
        self._objects: list[Any] = []
        self._names = {id(code): name for name, code in own.items()}
        self._needed: dict[str, Any] = {}
        #: Each object met, by identity, with its number once it is described. Holding on to the
        #: object keeps its identity from being reused.
        self._met: dict[int, tuple[Any, int | None]] = {}

    def describe(self, value: Any) -> dict[str, Any]:
        """Return the description of a value, whose arrays are then in `arrays`.

        The value is rebuilt from it once, so that what would not load is refused now.
        """
        try:
            root = self._value(value, "the object")
        except RecursionError:
            raise FileError("The object holds itself, or is nested too deeply.") from None
        found = {"own": list(self._needed), "objects": self._objects, "root": root}
        try:
            rebuilt(json.loads(json.dumps(found)), [x.view() for x in self.arrays], self._needed)
        except Exception as error:  # a user's class may raise anything
            raise FileError(
                f"The object cannot be saved, since it would not load again ({error!r}). A class "
                "of your own may need the methods to_saved and from_saved."
            ) from error
        return found

    def _value(self, value: Any, where: str) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) in (list, tuple):
            items = [self._value(item, where) for item in value]
            return items if type(value) is list else {"tuple": items}
        if isinstance(value, dict):
            return {"dict": [[self._value(x, where) for x in pair] for pair in value.items()]}
        if id(value) not in self._met:
            self._met[id(value)] = value, None
            entry = self._entry(value, where)
            self._met[id(value)] = value, len(self._objects)
            self._objects.append(entry)
        if (number := self._met[id(value)][1]) is None:
            raise FileError(f"A {type(value).__name__} cannot be saved, since it holds itself.")
        return {"object": number}

    def _entry(self, value: Any, where: str) -> dict[str, Any]:
        if isinstance(value, np.ndarray) and not np.ma.isMA(value):
            return self._array(np.asarray(value), where)
        value = results.lasting(value)
        cls = type(value)
        if hasattr(cls, "from_saved"):
            return self._instance(results.saved_as(value), value.to_saved())
        foreign = isinstance(value, np.ufunc) and value not in UFUNCS.values()
        for name, form in FORMS.items():
            if isinstance(value, form.of) and not foreign:
                return {"form": name, "parts": self._parts(form.split(value), f"a {name}")}
        if isinstance(value, Factor):
            return self._instance(cls, split_node(value))
        if dataclasses.is_dataclass(cls):
            fields = [field.name for field in dataclasses.fields(cls) if field.init]
            return self._instance(cls, {name: getattr(value, name) for name in fields})
        if catalogue.storable(cls):
            return self._instance(cls, value._asdict())
        if callable(value):
            return {"own": self._own(value)}
        cure = "Use plain values and arrays, or give it the methods to_saved and from_saved"
        cure = "Save what it has found instead" if catalogue.built_in(cls) else cure
        raise FileError(f"A {cls.__name__} cannot be saved, and {where} is or holds one. {cure}.")

    def _array(self, array: np.ndarray, where: str) -> dict[str, Any]:
        if array.dtype.kind in "OUT":
            items = self._value(array.ravel().tolist(), where)
            return {"items": items, "shape": array.shape, "text": array.dtype.kind != "O"}
        if array.dtype.kind not in NUMERIC:
            raise FileError(f"An array of {array.dtype} cannot be saved, and {where} holds one.")
        self.arrays.append(array)
        return {"array": len(self.arrays) - 1}

    def _instance(self, cls: type, parts: Mapping[str, Any]) -> dict[str, Any]:
        described = {"parts": self._parts(parts, f"a {cls.__name__}")}
        if catalogue.built_in(cls):
            return {"class": catalogue.stored_name(cls), **described}
        return {"own": self._own(cls), **described}

    def _parts(self, parts: Mapping[str, Any], whole: str) -> dict[str, Any]:
        return {name: self._value(part, f"{name!r} of {whole}") for name, part in parts.items()}

    def _own(self, code: Any) -> str:
        name = first = self._names.get(id(code)) or catalogue.name_of(code)
        count = 1
        while self._needed.setdefault(name, code) != code:
            count += 1
            name = f"{first} {count}"
        return name


def rebuilt(description: Mapping[str, Any], arrays: Sequence[Any], own: Mapping[str, Any]) -> Any:
    """Return the value that a `Writer` described."""
    if absent := [name for name in description["own"] if name not in own]:
        example = ", ".join(f"{name!r}: ..." for name in description["own"])
        raise FileError(
            f"It needs your own {', '.join(map(repr, absent))}, and a file never holds code. "
            f"Hand that in again, with fg.load(path, own={{{example}}})."
        )
    objects: list[Any] = []

    def value(coded: Any) -> Any:
        if isinstance(coded, list):
            return [*map(value, coded)]
        if not isinstance(coded, dict):
            return coded
        if "object" in coded:
            return objects[coded["object"]]
        return tuple(value(coded["tuple"])) if "tuple" in coded else dict(value(coded["dict"]))

    for entry in description["objects"]:
        if "array" in entry:
            found = arrays[entry["array"]]
        elif "items" in entry:
            found = np.fromiter(value(entry["items"]), object).reshape(entry["shape"])
            found = found.astype(str) if entry["text"] else found
        elif "parts" in entry:
            found = _join(entry, own)(**{name: value(x) for name, x in entry["parts"].items()})
        else:
            found = own[entry["own"]]
        objects.append(found)
    return value(description["root"])


def _join(entry: Mapping[str, Any], own: Mapping[str, Any]) -> Any:
    """Return what builds an entry's object from its parts."""
    if "form" in entry:
        return FORMS[entry["form"]].join
    cls = own[entry["own"]] if "own" in entry else catalogue.find(entry["class"], entry.get("home"))
    if not isinstance(cls, type) or not catalogue.storable(cls):
        raise FileError(f"Its {entry['own']!r} was a class, such as a node's, and not {cls!r}.")
    if hasattr(cls, "from_saved"):
        return lambda **parts: cls.from_saved(parts)
    return functools.partial(join_node, cls) if issubclass(cls, Factor) else cls
