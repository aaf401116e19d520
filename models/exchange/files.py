"""Reading and writing model files, plain or gzipped."""

import gzip
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from factorgraph.data.cases import CASE
from factorgraph.errors import FactorGraphError, GraphError, TooLargeError
from factorgraph.files import naming, replacing
from factorgraph.graph import Graph, require_graph
from factorgraph.models.exchange import bif, pgmpy_files, uai
from factorgraph.models.exchange.network import TableNetwork

#: The most text that a file may hold, once it is unzipped.
MOST_BYTES = 2**28
WRITERS = {".bif": bif.written, ".uai": uai.written}
READERS = {
    ".bif": bif.parse,
    **dict.fromkeys([".uai", ".suai"], uai.parse),
    **dict.fromkeys([".xmlbif", ".bifxml", ".xml"], pgmpy_files.parse_xmlbif),
    ".net": pgmpy_files.parse_net,
    ".xdsl": pgmpy_files.parse_xdsl,
}


def read(path: str | os.PathLike[str]) -> Graph:
    """Return the graph in a ``.bif``, ``.xmlbif``, ``.net``, ``.xdsl`` or ``.uai`` file.

    Any may be gzipped, with ``.gz`` after that ending. Names are kept, but the variables of a UAI
    file are ``x0``, ``x1`` and so on.
    """
    with _naming(path) as file:
        return _format(file, READERS)(_text(file)).graph()


def read_evidence(path: str | os.PathLike[str], graph: Graph) -> dict[str, Any]:
    """Return a UAI evidence file, of either form, as data for a graph.

    Variables and states are numbered in the graph's order. Several cases become a batch along the
    dimension ``case``.
    """
    with _naming(path) as file:
        variables = list(require_graph(graph).variables.values())
        cases = uai.parse_evidence(_text(file), [v.size for v in variables])
    if len(cases) == 1:
        return {variables[i].name: variables[i].labels[k] for i, k in cases[0].items()}
    import xarray as xr

    data = {}
    for i in sorted({i for case in cases for i in case}):
        states = (variables[i].labels[case[i]] if i in case else None for case in cases)
        data[variables[i].name] = xr.DataArray(np.fromiter(states, object), dims=CASE)
    return data


def write(
    graph: Graph, path: str | os.PathLike[str], *, sizes: Mapping[str, int] | None = None
) -> None:
    """Write a discrete graph as ``.bif`` or ``.uai``, gzipped if the name then ends in ``.gz``.

    Time and plates are written out, with the lengths in `sizes`. BIF takes only Bayesian networks,
    and UAI keeps the order of variables and states but not their names.
    """
    with _naming(path) as target:
        content = _format(target, WRITERS)(TableNetwork.of(graph, sizes)).encode()
        with replacing(target) as draft:
            draft.write_bytes(gzip.compress(content, mtime=0) if _zipped(target) else content)


def _naming(path: Any) -> Any:
    return naming(path, FactorGraphError, EOFError, zlib.error)


def _zipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _format(path: Path, formats: Mapping[str, Any]) -> Any:
    suffix = (path.with_suffix("") if _zipped(path) else path).suffix.lower()
    if suffix not in formats:
        raise GraphError(f"The name must end in one of {', '.join(formats)}, or that and .gz.")
    return formats[suffix]


def _text(path: Path) -> str:
    parts, length = [], 0
    try:
        with (gzip.open if _zipped(path) else open)(path, "rt", encoding="utf-8-sig") as file:
            while length <= MOST_BYTES and (part := file.read(2**20)):
                parts.append(part)
                length += len(part)
    except UnicodeDecodeError as error:
        raise GraphError(f"It is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if length > MOST_BYTES:
        raise TooLargeError(f"It holds more than the limit of {MOST_BYTES:,} characters.")
    return "".join(parts)
