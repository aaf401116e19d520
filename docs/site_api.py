"""A Griffe extension that fits the API reference to this package's docstrings."""

from itertools import groupby

import griffe

#: Users construct the subclasses of these, and only the toolkit calls their methods.
INTERFACES = {"Collapse", "Factor", "Schedule"}


class Reference(griffe.Extension):
    """Hides the rules of nodes and schedules, and keeps parameters that share a text together."""

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """Leave only the constructor and the fields of a built-in node or schedule."""
        if INTERFACES & {base.name for base in cls.mro()}:
            for name, member in list(cls.members.items()):
                if name != "__init__" and (member.is_function or "property" in member.labels):
                    cls.del_member(name)

    def on_object(self, *, obj: griffe.Object, **_: object) -> None:
        """Join again a line such as ``a, b``, which Griffe repeats for each name with a's type."""
        if obj.docstring is None:
            return
        for section in obj.docstring.parsed:
            if isinstance(section, griffe.DocstringSectionParameters):
                groups = groupby(section.value, key=lambda parameter: parameter.description)
                section.value = [joined(list(group)) for _, group in groups]


def joined(group: list[griffe.DocstringParameter]) -> griffe.DocstringParameter:
    """Return one entry for parameters that have the same description."""
    if len(group) == 1:
        return group[0]
    names = ", ".join(parameter.name for parameter in group)
    return griffe.DocstringParameter(names, description=group[0].description)
