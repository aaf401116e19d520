"""Each node, schedule and driver agrees with an oracle or is refused, as the manual says."""

import pytest
from compatibility import BELIEF_PLANNERS, NODES, PAGE, PLANNERS, SCHEDULES, TABLES, row, section

import factorgraph as fg
from factorgraph import nodes, schedules


@pytest.mark.parametrize(("table", "name"), [(t, name) for t in TABLES for name in TABLES[t][0]])
def test_a_row_is_as_the_manual_gives_it(table, name):
    lines = section(PAGE.read_text("utf-8"), table)[1].splitlines()
    assert row(table, name) in lines, "run python tests/compatibility.py"


def test_no_node_or_schedule_is_left_out():
    def subclasses(module, base):
        found = {name: getattr(module, name) for name in module.__all__}
        return {name for name, x in found.items() if isinstance(x, type) and issubclass(x, base)}

    graphs = (case.graph(True) for case in NODES.values())
    used = {base.__name__ for g in graphs for factor in g.factors for base in type(factor).__mro__}
    assert subclasses(nodes, fg.Factor) <= used
    users_own = {"Schedule", "Written", "Edited"}
    assert subclasses(schedules, schedules.Schedule) - users_own == {
        *SCHEDULES,
        *PLANNERS,
        *BELIEF_PLANNERS,
    }
