"""The members of a plate of readings, sent as one message so that the work is on whole arrays."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from factorgraph.engine.tree import Array
from factorgraph.factor import Factor
from factorgraph.layout.sliced.cliques import Move, SliceClique
from factorgraph.layout.sliced.grounding import Instance, Slot
from factorgraph.layout.sliced.port_inputs import PortInputs
from factorgraph.messages.discrete import Axes
from factorgraph.messages.gaussian import OWN, Extent, Gaussian

#: Fewer members than this are sent one by one, which is easier to follow in the debugger.
LEAST = 6


@dataclass(frozen=True, eq=False)
class Plate:
    """Instances of one factor that read the same hidden slots, apart from a child each."""

    members: tuple[Instance, ...]

    @property
    def factor(self) -> Factor:
        """The factor that they are instances of."""
        return self.members[0].factor

    def __repr__(self) -> str:
        return f"{self.factor} x {len(self.members)}"


def members(subject: Instance | Plate) -> tuple[Instance, ...]:
    """Return the instances that one move applies."""
    return subject.members if isinstance(subject, Plate) else (subject,)


def ports(
    inputs: PortInputs, members: Sequence[Instance], modes: Axes, vectors: Mapping[Slot, Any]
) -> dict[str, Any]:
    """Return the keywords of a `reweighted` rule, for one instance or for a plate of them."""
    if len(members) == 1:
        return inputs.ports(members[0], modes, vectors)
    return inputs.stacked(members, modes, vectors) | {"members": len(members)}


def tables(instances: Sequence[Instance]) -> list[Instance | Plate]:
    """Group the instances without hidden reals that give potentials over the same slots."""
    groups = _grouped({each: (each.factor, each.discretes) for each in instances if _plain(each)})
    return list(dict.fromkeys(groups.get(each, each) for each in instances))


def moves(clique: SliceClique, kept: Sequence[Slot]) -> list[Move]:
    """Return a clique's moves with each plate in place of its members and their readings."""
    instances = [subject for _, subject in clique.moves if isinstance(subject, Instance)]
    uses = Counter([*kept, *(slot for each in instances for slot in each.reals)])
    uses.update(subject.current for kind, subject in clique.moves if kind == "alias")
    observed = {subject for kind, subject in clique.moves if kind == "observe"}
    keys: dict[Instance, Hashable] = {}
    for kind, each in clique.moves:
        child = each.defines if kind == "define" else None
        leaf = child is not None and child in observed and uses[child] == 1
        linear = (kind == "constrain" or leaf) and each.factor.linear
        if (linear or (kind == "tilt" and each.factor.has.reweighted)) and _plain(each):
            keys[each] = (each.factor, each.discretes, kind, *(s for s in each.reals if s != child))
    groups = _grouped(keys)
    children = {each.defines for kind, each in clique.moves if kind == "define" and each in groups}
    return [
        Move(kind, groups.get(subject, subject))
        for kind, subject in clique.moves
        if (
            groups[subject].members[-1] is subject if subject in groups else subject not in children
        )
    ]


def end_to_end(vector: Gaussian, count: int, rank: int) -> Gaussian:
    """Return a Gaussian with a first axis of `count` members, then `rank` of modes, as one vector.

    The members share every source but the rule's own noise.
    """

    def entries(array: Array, core: int = 1) -> Array:
        array = np.reshape(array, (1,) * (1 + rank + core - array.ndim) + array.shape)
        array = np.moveaxis(np.broadcast_to(array, (count, *array.shape[1:])), 0, -2)
        return array.reshape(*array.shape[:-2], -1)

    def roots(blocks: dict[Hashable, Array]) -> dict[Hashable, Array]:
        found = {source: entries(block, 2) for source, block in blocks.items()}
        own = found[OWN]
        owner = np.repeat(np.eye(count, dtype=bool), vector.size, 1)[:, None, :]
        found[OWN] = np.where(owner, own[..., None, :, :], 0.0).reshape(
            *own.shape[:-2], -1, own.shape[-1]
        )
        return found

    mean, sizes, spread = vector.extent
    extent = Extent(entries(mean), roots(sizes), entries(spread))
    return Gaussian(entries(vector.mean), roots(vector.roots), extent, vector.flat)


def _plain(instance: Instance) -> bool:
    fixed = not any(options[0].conditions for options in instance.options.values())
    return fixed and instance.factor.stacks


def _grouped(keys: dict[Instance, Any]) -> dict[Any, Plate]:
    groups: dict[Hashable, list[Instance]] = {}
    for each, key in keys.items():
        groups.setdefault(key, []).append(each)
    plates = [Plate(tuple(group)) for group in groups.values() if len(group) >= LEAST]
    return {each: plate for plate in plates for each in plate.members}
