"""Keeping a replacement in force where a backward pass recomputes the messages of a forward one."""

import functools
from collections.abc import Callable
from typing import Any

from factorgraph.engine.program import Access
from factorgraph.engine.tree import Tree
from factorgraph.families import Parts, family_of
from factorgraph.stepping.cursor import Cursor, Patch, Sent
from factorgraph.stepping.sites import Address, Site, SiteIndex


def repeats(sites: SiteIndex) -> dict[Site, list[Site]]:
    """Return, for each send of a forward pass, those of a backward pass that repeat it."""
    found: dict[Any, list[Site]] = {}
    for site in sites.all:
        if site.backward and site.edge.local:
            found.setdefault(_identity(site), []).append(site)
    return {site: found.get(_identity(site), []) for site in sites.all if not site.backward}


def repeating(sites: SiteIndex) -> set[Site]:
    """Return the sends of a backward pass that only repeat others."""
    return {site for again in repeats(sites).values() for site in again}


def moves_anchor(sent: Sent, changes: Parts) -> bool:
    """Tell whether some changes move what other messages are stored relative to."""
    return not sent.writes[0].family.anchors.isdisjoint(changes)


def patches(cursor: Cursor, sent: Sent, changes: Parts, new: Tree) -> dict[Address, Patch]:
    """Return the patches that make a replaced message hold when it is recomputed.

    They make the replacement act on the past as a factor would: the new message over the old.
    """
    if sent.site.backward:
        return {}
    sites, message = cursor.sites, sent.writes[0]
    repeated = repeats(sites)

    def later(site: Site) -> list[Address]:
        every = (sites.nearest(each, sent.position, sent.address, True) for each in repeated[site])
        return [address for address in every if address]

    def again(rule: Callable[..., Tree], _: Cursor) -> Callable[..., Tree]:
        return lambda *x: message.family.edit_again(rule(*x), message.value, new, changes)

    found: dict[Address, Patch] = dict.fromkeys(later(sent.site), again)
    here = [edit for edit in cursor.edits if edit.sent.position == sent.position]
    if moves_anchor(sent, changes) and not any(moves_anchor(e.sent, e.changes) for e in here):
        for site in sites.all:
            if site.loops == sent.site.loops and family_of(site.edge).anchors:
                for address in later(site):
                    inner = found.get(address)
                    found[address] = functools.partial(_restating, sites[address], inner)
    return found


def _identity(site: Site) -> tuple[Any, ...]:
    return site.edge.name, site.send.label, site.send.source


def _restating(
    site: Site, inner: Patch | None, rule: Callable[..., Tree], cursor: Cursor
) -> Callable[..., Tree]:
    """Return a rule whose relative inputs refer to its own result, which a replacement overrode."""
    rule = inner(rule, cursor) if inner else rule

    def restated(*inputs: Tree) -> Tree:
        anchor, given = rule(*inputs), list(inputs)
        for i, access in enumerate(site.send.inputs):
            if isinstance(access, Access):
                family = cursor.message(access, given[i]).family
                given[i] = family.restated(given[i], family_of(site.edge), anchor)
        return rule(*given)

    return restated
