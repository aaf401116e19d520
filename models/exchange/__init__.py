"""Graphs to and from other tools and files: pgmpy, networkx, BIF, XMLBIF, NET, XDSL and UAI."""

from factorgraph.models.exchange.files import read, read_evidence, write
from factorgraph.models.exchange.pgmpy_export import to_pgmpy
from factorgraph.models.exchange.pgmpy_import import from_pgmpy
from factorgraph.models.exchange.structure import to_networkx

__all__ = ["from_pgmpy", "read", "read_evidence", "to_networkx", "to_pgmpy", "write"]
