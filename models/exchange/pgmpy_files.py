"""XMLBIF, Hugin's NET and GeNIe's XDSL, through pgmpy's readers.

Those pass over what they do not know, and stumble on comments and white space. So each text is
checked and tidied first, and the tables are taken as they were read.
"""

import contextlib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from factorgraph.errors import FactorGraphError, GraphError
from factorgraph.models.exchange.network import NamedTable, TableNetwork, require_small

_STRING_OR_COMMENT = re.compile(r'"((?:\\.|[^"\\])*)"|%[^\n]*')
_STATES = re.compile(r"\bstates ?= ?\(([^{}=]*?)\) ?;")


def parse_xmlbif(text: str) -> TableNetwork:
    """Return the network in an XMLBIF file."""
    from pgmpy.readwrite import XMLBIFReader

    with _reading("XMLBIF"):
        root = _tree(text, "BIF")
        for variable in root.iter("VARIABLE"):
            if (kind := variable.get("TYPE", "nature")) != "nature":
                raise _not_a_table(variable.findtext("NAME"), kind)
        for table in root.iter("PROBABILITY"):  # as version 0.2 calls it
            table.tag = "DEFINITION"
        for network in root.findall("NETWORK"):
            ElementTree.SubElement(network, "NAME")
        reader = XMLBIFReader(string=ElementTree.tostring(root, "unicode"))
        defined = [each.text for each in root.iter("FOR")]
        return _network(reader, reader.variables, defined, reader.variable_CPD)


def parse_xdsl(text: str) -> TableNetwork:
    """Return the network in an XDSL file."""
    from pgmpy.readwrite import XDSLReader

    with _reading("XDSL"):
        root = _tree(text, "smile")
        root.attrib.setdefault("id", "")
        if root.find("dynamic") is not None:
            raise GraphError("It is a dynamic network. Unroll it before saving.")
        # pyAgrum lists the parents in the reverse of the order that its tables follow.
        backwards = any(x.get("app", "").startswith("aGrUM") for x in root.iter("genie"))
        for node in root.findall("nodes/*"):
            if node.tag == "deterministic":
                _tabulate(node)
            elif node.tag != "cpt":
                raise _not_a_table(node.get("id"), node.tag)
            for parents in node.findall("parents"):
                if not parents.text:
                    node.remove(parents)
                elif backwards:
                    parents.text = " ".join(reversed(parents.text.split()))
        reader = XDSLReader(string=ElementTree.tostring(root, "unicode"))
        network = _network(reader, reader.variables, reader.variables, reader.variable_CPD)
    return network._replace(tables=[*map(_reversed, network.tables)]) if backwards else network


def parse_net(text: str) -> TableNetwork:
    """Return the network in a NET file."""
    from pgmpy.readwrite import NETReader

    strings: dict[str, str] = {}

    def hidden(match: re.Match[str]) -> str:
        if match[1] is None:
            return " "
        strings[key := f'"{len(strings)}"'] = re.sub(r"\\(.)", r"\1", match[1])
        return f" {key} "

    text = " ".join(_STRING_OR_COMMENT.sub(hidden, text).split())
    other = r"\b(continuous|function|decision|utility|instance) (?:node )?([^\s{}=]+) ?[{:]"
    if found := re.search(other, text):
        raise _not_a_table(found[2], found[1])
    names = re.findall(r"\bnode ([^\s{}=]+) ?\{", text)
    states = [[strings.get(x, x) for x in each.split()] for each in _STATES.findall(text)]

    class Reader(NETReader):
        def get_states(self) -> dict[str, list[str]]:
            """Its own reads the whole text again for each node, and splits a name at a space."""
            return dict(zip(names, states, strict=True))

    with _reading("NET"):
        reader = Reader(string=_STATES.sub("", text).replace("/", " "))
        defined = re.findall(r"\bpotential ?\( ?([^\s|)]+)", text)
        if len(reader.variable_cpds) < len(set(defined)):
            raise GraphError("A potential has no data. Save the network with all of its tables.")
        return _network(reader, names, defined, reader.variable_cpds)


@contextlib.contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except FactorGraphError:
        raise
    except KeyError as error:
        raise GraphError(f"It is not sound {kind}: {error} is missing.") from None
    except (ValueError, LookupError, AttributeError, TypeError, ArithmeticError) as error:
        raise GraphError(f"It is not sound {kind} ({error}).") from None
    except (ElementTree.ParseError, RecursionError) as error:
        raise GraphError(f"It is not sound XML ({error}).") from None


def _tree(text: str, tag: str) -> ElementTree.Element:
    """Return a document with plain white space. No entity is expanded, and nothing is fetched."""
    if "<!ENTITY" in text:
        raise GraphError("It declares XML entities, which are not read. Write their text in full.")
    root = ElementTree.fromstring(text.lstrip())
    if root.tag != tag:
        raise GraphError(f"Its root is <{root.tag}>, not <{tag}>. Check the ending of its name.")
    for element in root.iter():
        element.text = " ".join((element.text or "").split())
    return root


def _tabulate(node: ElementTree.Element) -> None:
    """Turn a deterministic node into one with a table."""
    states = [state.attrib["id"] for state in node.findall("state")]
    results = node.findtext("resultingstates", "").split()
    require_small(len(states) * len(results), f"The table of {node.get('id')!r} has")
    node.tag = "cpt"
    table = ElementTree.SubElement(node, "probabilities")
    table.text = " ".join("01"[state == result] for result in results for state in states)


def _reversed(table: NamedTable) -> NamedTable:
    """Return a table with its parents in the opposite order."""
    order = [*reversed(range(len(table.scope) - 1)), len(table.scope) - 1]
    return table._replace(
        scope=tuple(table.scope[i] for i in order), values=table.values.transpose(order)
    )


def _network(
    reader: Any, names: Sequence[str], defined: Sequence[Any], columns: Mapping[str, Any]
) -> TableNetwork:
    """Return a reader's tables, whose `columns` are (the child's states, those of its parents)."""
    states, tables = reader.variable_states, []
    if not names:
        raise GraphError("It has no variables.")
    for listed, what in ((names, "is declared"), (defined, "has a table")):
        if len(set(listed)) < len(listed):
            twice = next(name for i, name in enumerate(listed) if name in listed[:i])
            raise GraphError(f"{twice!r} {what} twice.")
    for name, values in columns.items():
        scope = (*reader.variable_parents[name], name)
        shape = [len(states[each]) for each in scope]
        require_small(math.prod(shape), f"The table of {name!r} has", len(shape))
        if (count := sum(map(len, values))) != math.prod(shape):
            raise GraphError(f"The table of {name!r} has {count} entries, not {math.prod(shape)}.")
        tables.append(NamedTable(scope, np.array(values, float).T.reshape(shape), True))
    network = TableNetwork(states, tables)
    if flaw := network.flaw():
        raise GraphError(f"It is no Bayesian network: {flaw}.")
    return network


def _not_a_table(name: Any, kind: str) -> GraphError:
    return GraphError(f"{name!r} is a {kind} node, and only chance nodes with tables are read.")
