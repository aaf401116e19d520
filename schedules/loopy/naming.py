"""The user's words for the factors of a rule group, and for the variables that they send to."""

import numpy as np

from factorgraph.families import Link, listed
from factorgraph.indexes.axes import Axes
from factorgraph.layout.flat import names
from factorgraph.schedules.loopy.network import RuleGroup


def factor_name(
    rule_group: RuleGroup, factor: int, name: names.FactorNames, axes: Axes | None = None
) -> str:
    """Return one of a rule group's factors with the members that it joins."""
    return " * ".join(name(*each, axes) for each in rule_group.instances(factor))


def link(rule_group: RuleGroup, factor: int, cluster: int, to_variable: bool) -> Link:
    """Return the edge between one of the factors and the first of its sites in a cluster."""
    group, instance = rule_group.instances(factor)[0]
    site = next(x for x in group.sites[instance].tolist() if rule_group.layout.of[x] == cluster)
    return names.link(group, instance, site, to_variable)


def ends(rule_group: RuleGroup) -> tuple[str, str]:
    """Return the first few of a rule group's factors as they were added, and of their variables."""
    layout = rule_group.layout
    sites, inside = layout.sites, np.zeros(layout.count + 1, bool)
    inside[rule_group.clusters] = True
    owners = np.unique(sites.owner[inside[layout.of] & (layout.of >= 0)])
    added = (factor for group in rule_group.groups for factor in group.origins)
    return listed(added), listed(sites.variables[owner].name for owner in owners)
