"""Running a schedule a message at a time: stopping, reading, editing, rewinding and comparing.

`run` is the face. It moves with `factorgraph.stepping`, and knows a message only by its
`factorgraph.families.Family` and a schedule only by its `Binding`.
"""

from factorgraph.schedules.debugging.comparing import Comparison, compare
from factorgraph.schedules.debugging.conditions import (
    Condition,
    CostlyCollapse,
    Improper,
    RisingFreeEnergy,
    Surprising,
)
from factorgraph.schedules.debugging.diagnosis import Diagnosis, Finding
from factorgraph.schedules.debugging.run import Run
from factorgraph.schedules.debugging.starting import start, start_most_probable
from factorgraph.schedules.debugging.steps import Step

__all__ = [
    "Comparison",
    "Condition",
    "CostlyCollapse",
    "Diagnosis",
    "Finding",
    "Improper",
    "RisingFreeEnergy",
    "Run",
    "Step",
    "Surprising",
    "compare",
    "start",
    "start_most_probable",
]
