"""The families of messages in natural parameters: on one edge, or on all those of a block."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from factorgraph.engine import linalg
from factorgraph.engine.program import Edge
from factorgraph.engine.tree import Array, Spec
from factorgraph.engine.workspace import Workspace
from factorgraph.families import Family, Parts, Route
from factorgraph.families.discrete import normalised
from factorgraph.indexes.axes import Axes
from factorgraph.layout.flat import names
from factorgraph.messages import information
from factorgraph.schedules.loopy import naming
from factorgraph.schedules.loopy.network import RuleGroup
from factorgraph.schedules.loopy.rules.base import Port
from factorgraph.schedules.loopy.rules.gaussians import rows_of

if TYPE_CHECKING:
    import xarray as xr

#: The dimensions of the problems in a batch, and of the array of beliefs.
PROBLEM, ENTRY = "problem", "entry"
#: Where a workspace keeps `SiteData.origin`. No send reads it.
ORIGIN = Edge("origin", Spec(), (PROBLEM, ENTRY))

Field = tuple[tuple[str, ...], np.ndarray]


class Messages(NamedTuple):
    """`values` (entries, lanes) on all the edges of some `factors`; -1 marks an unused lane."""

    values: Array
    factors: Array


class _Row(NamedTuple):
    """One message of a block, as a window on it, and the two ends of its edge."""

    port: Port
    values: np.ndarray
    factor: int
    cluster: int


class BlockFamily(Family):
    """`Messages`, shown along the dimension ``edge`` with each one's ``factor`` and ``variable``.

    States have `probs` and `log_weight`. Reals have `precision`, `shift` and any `pinned`
    directions, and `mean` and `cov` if all are proper. Smaller messages are padded with zeros.

    Parameters
    ----------
    loop
        The dimension of the rule group's blocks.
    to_variable
        Whether the factors are the senders.
    """

    def __init__(
        self, rule_group: RuleGroup, name: names.FactorNames, loop: str, to_variable: bool
    ) -> None:
        self.rule_group, self.to_variable, self._name = rule_group, to_variable, name
        self._loops = (loop, f"neighbour_in_{loop}")
        self._axes: Axes | None = None
        self._origin: np.ndarray | None = None

    def in_run(self, axes: Axes, workspace: Workspace, place: Mapping[str, Any]) -> Self:
        """Return the family that knows the members' labels, and where reals are measured from."""
        own = copy.copy(self)
        own._axes = axes
        if ORIGIN in workspace.arrays:
            own._origin = workspace[ORIGIN][place.get(PROBLEM, 0)]
        return own

    def label(self, message: Messages) -> "xr.Dataset":
        """Return the parts of every message in a block."""
        import xarray as xr

        layout, rows = self.rule_group.layout, self._rows(message)
        if not rows:
            return xr.Dataset()
        with np.errstate(all="ignore"):
            each = [fields(row.port, row.values, self._centre(row)) for row in rows]
        if not all("mean" in own for own in each if "shift" in own):
            each = [{k: v for k, v in own.items() if k not in ("mean", "cov")} for own in each]
        found = {
            name: _stacked(name, [own.get(name) for own in each])
            for name in dict.fromkeys(name for own in each for name in own)
        }
        coords = self._coords(rows)
        variables = {
            layout.sites.variable(site) for row in rows for site in layout.members(row.cluster)
        }
        counts = {"state": [x.port.states for x in rows], "component": [x.port.size for x in rows]}
        for dim, sizes in counts.items():
            own = {v.labels for v in variables if (v.kind == "discrete") == (dim == "state")}
            if [len(labels) for labels in own] == [max(sizes)]:
                coords[dim] = (dim, np.fromiter(own.pop(), object))
        return xr.Dataset(found, coords)

    def route(self, message: Messages) -> Route:
        """Return the factors and the variables that a block joins, and a link for each row."""
        rule_group, rows = self.rule_group, _edges(self.rule_group, message)
        links = [naming.link(rule_group, row.factor, row.cluster, self.to_variable) for row in rows]
        factors, variables = self._ends(rows)
        ends = (factors, variables) if self.to_variable else (variables, factors)
        return Route(links, *ends, self._loops)

    def members(self, message: Messages) -> tuple[int, ...]:
        """Return the factors in the lanes."""
        return tuple(factor for factor in message.factors.tolist() if factor >= 0)

    def edit(self, message: Messages, changes: Parts) -> Messages:
        """Change each edge's message that differs, from its moments or its natural parameters."""
        old, block = self.label(message), message._replace(values=np.array(message.values))
        edited = old.assign({name: old[name].copy(data=value) for name, value in changes.items()})
        for k, row in enumerate(self._rows(block)):
            new = {
                str(name): part.values[k][tuple(map(slice, _shape(part.dims, row.port)))]
                for name, part in edited.items()
            }
            changed = {name for name in new if not edited[name][k].equals(old[name][k])}
            rewrite(row.port, row.values, new, changed, self._centre(row))
        return block

    def improper(self, message: Messages) -> Array:
        """Tell whether any message in a block cannot be normalised."""
        rule, found = self.rule_group.rule, np.False_
        for port, own in zip(rule.ports, rule.parts(message.values), strict=True):
            found = found | degenerate(port, own)
        return np.any(found & (message.factors >= 0))

    def _rows(self, message: Messages) -> list[_Row]:
        return _edges(self.rule_group, message)

    def _coords(self, rows: Sequence[_Row]) -> dict[str, Any]:
        factors, variables = self._ends(rows)
        return {"factor": ("edge", factors), "variable": ("edge", variables)}

    def _ends(self, rows: Sequence[_Row]) -> tuple[list[str], list[str]]:
        rule_group, axes = self.rule_group, self._axes
        factors = [naming.factor_name(rule_group, row.factor, self._name, axes) for row in rows]
        return factors, [rule_group.layout.name(row.cluster, axes) for row in rows]

    def _centre(self, row: _Row) -> np.ndarray | None:
        if self._origin is None:
            return None
        places = self.rule_group.layout.components(np.array([row.cluster]), row.port)
        return self._origin[places[:, 0]]


class BeliefsFamily(BlockFamily):
    """The beliefs about a block's variables, with one row for each."""

    def _rows(self, message: Messages) -> list[_Row]:
        layout, rows = self.rule_group.layout, {x.cluster: x for x in super()._rows(message)}
        return [
            x._replace(port=layout.port(k), values=x.values[layout.unpadded(k, x.port)])
            for k, x in rows.items()
        ]

    def _coords(self, rows: Sequence[_Row]) -> dict[str, Any]:
        return {"variable": ("edge", self._ends(rows)[1])}


class ChangeFamily(BlockFamily):
    """How far each message of a block would move: `Messages` with one entry for each port."""

    def label(self, message: Messages) -> "xr.Dataset":
        """Return each edge's `change`."""
        import xarray as xr

        rows = self._rows(message)
        change = [float(row.values) for row in rows]
        return xr.Dataset({"change": ("edge", change)}, self._coords(rows))

    def improper(self, message: Messages) -> Array:
        """Tell that a change is no distribution, proper or not."""
        return np.False_

    def change(self, message: Messages) -> Array:
        """Return the largest."""
        return message.values.max()

    def _rows(self, message: Messages) -> list[_Row]:
        return _edges(self.rule_group, message, list(message.values))


def fields(port: Port, message: np.ndarray, origin: np.ndarray | None = None) -> dict[str, Field]:
    """Return the parts of a message (entries, 1), along ``state`` and ``component``.

    Its reals are measured from any `origin`, and shown from zero.
    """
    found: dict[str, Field] = {}
    log_weight = port.log_weights(message)
    if port.size:
        rows = rows_of(port, message, message)
        solved = information.integrate(rows)[0]
        form, moments = information.leading(port.form(message), 3), solved.moments()
        centre = np.zeros(port.size) if origin is None else origin
        vector, matrix, precision = ("component",), ("component", "component_"), form[..., :-1, 0]
        shift = form[..., -1, 0] + np.matvec(precision, centre)
        real = {"precision": (matrix, precision), "shift": (vector, shift)}
        if port.forms == 2:
            real["pinned"] = (matrix, form[..., :-1, 1])
        if solved.proper.all():
            real |= {"mean": (vector, moments.mean + centre), "cov": (matrix, moments.cov)}
        for name, (dims, array) in real.items():
            found[name] = (("state", *dims), array[:, 0]) if port.states else (dims, array[0, 0])
        if port.states:
            log_weight = log_weight + solved.log_volume - rows.log_value()
    if port.states:
        found["probs"] = (("state",), normalised(log_weight[:, 0]))
        found["log_weight"] = (("state",), log_weight[:, 0])
    return found


def rewrite(
    port: Port, message: np.ndarray, new: Parts, changed: set[str], origin: np.ndarray | None = None
) -> None:
    """Give a message, in place, the `fields` that are `new`. Some of those have `changed`."""
    if port.size and changed:
        precision, shift = new["precision"], new["shift"]
        if changed & {"mean", "cov"}:
            precision = linalg.solve(new["cov"], np.eye(port.size))
            shift = np.matvec(precision, new["mean"])
        if origin is not None:
            shift = shift - np.matvec(precision, origin)
        form = np.concatenate([precision, shift[..., None]], -1)
        port.form(message)[:, :, 0, :, 0] = information.trailing(
            form.reshape(-1, *form.shape[-2:]), 2
        )
    if port.states and changed:
        message[: port.states] = 0.0
        wanted = np.log(new["probs"]) if "probs" in changed else new["log_weight"]
        message[: port.states, 0] = wanted - fields(port, message)["log_weight"][1]


def degenerate(port: Port, message: Array) -> Array:
    """Tell, for each lane, whether a message is zero everywhere or flat along some direction."""
    found = np.False_
    if port.states:
        found = (port.log_weights(message) == -np.inf).all(0)
    if port.size:
        found = found | ~information.integrate(rows_of(port, message, message))[0].proper.all(0)
    return found


def _shape(dims: tuple[Hashable, ...], port: Port) -> list[int]:
    return [max(port.states, 1) if dim == "state" else port.size for dim in dims[1:]]


def _edges(rule_group: RuleGroup, block: Messages, parts: Any = None) -> list[_Row]:
    """Return a row for each edge of a block. `parts` has an array for each port, lanes last."""
    ports, windows = rule_group.rule.ports, parts is None
    parts = rule_group.rule.parts(block.values) if windows else parts
    return [
        _Row(port, part[:, lane, None] if windows else part[lane], factor, cluster)
        for lane, factor in enumerate(block.factors.tolist())
        for port, part, cluster in zip(ports, parts, rule_group.clusters[factor], strict=True)
        if factor >= 0 and cluster >= 0
    ]


def _stacked(name: str, each: list[Field | None]) -> Field:
    given = [field for field in each if field is not None]
    dims = max((dims for dims, _ in given), key=len)
    arrays = [f and f[1].reshape((1,) * (len(dims) - len(f[0])) + f[1].shape) for f in each]
    shape = np.max([array.shape for array in arrays if array is not None], 0)
    whole = np.full((len(each), *shape), -np.inf if name == "log_weight" else 0.0)
    for row, array in zip(whole, arrays, strict=True):
        if array is not None:
            row[tuple(map(slice, array.shape))] = array
    return ("edge", *dims), whole
