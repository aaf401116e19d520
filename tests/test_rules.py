"""A factor says which rules it has, and nothing has to probe it."""

import ast
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import factorgraph as fg
from factorgraph import rules
from factorgraph.expressions import affine
from factorgraph.messages.gaussian import Gaussian
from factorgraph.nodes import Cost, Node, Normal

ROOT = Path(__file__).parents[1]
#: What the source calls a factor, a wrapper or a port.
SUBJECTS = re.compile(r"(.*[._])?(f|factor|node|original|reader|cost|port|atom|ref|defines)")
#: Attributes that only a factor, a wrapper or a port would be asked for.
MEMBERS = {*rules.NAMES, *rules.Flags.__annotations__, "ports", "original", "selectors", "picks"}


def probes(source):
    for call in ast.walk(ast.parse(source)):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("hasattr", "getattr"):
            subject, name = (ast.unparse(argument) for argument in call.args[:2])
            if SUBJECTS.fullmatch(subject) or name.strip("'") in MEMBERS:
                yield ast.unparse(call)


def test_no_schedule_layout_or_template_probes_a_factor_or_a_port():
    assert len([*probes("hasattr(x, 'tilted'), getattr(x.factor, name), getattr(x, name)")]) == 2
    paths = [*ROOT.glob("schedules/**/*.py"), *ROOT.glob("factorgraph/layout/**/*.py")]
    paths += [ROOT / "factorgraph" / name for name in ("graph.py", "template.py")]
    assert [(p.name, probe) for p in paths for probe in probes(p.read_text("utf-8"))] == []


def test_the_record_has_a_field_for_each_rule_of_the_protocols():
    methods = {name for name, _ in inspect.getmembers(rules.Rules) if not name.startswith("_")}
    assert methods == set(rules.NAMES) >= set(rules.TRACED)


class Drift(Node):
    child = "now"

    def to_now(self, before):
        return before, 1.0


class Shift(Node):
    def tilted(self, now, before):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("node", "written", "derived"),
    [
        (Drift, set(), {"log_density", "tilted", "forward", "tangent", "draw"}),
        (Shift, {"tilted"}, set()),
    ],
)
def test_a_node_has_the_rules_that_it_wrote_and_those_that_follow(node, written, derived):
    g = fg.Graph()
    x = g.real("x", 1, over="time")
    (added,) = g.add(node(x, x.prev)).factors
    assert (set(added.has.names), set(added.has.derived)) == (written | derived, derived)


def test_a_rule_may_be_set_on_the_instance_and_a_number_is_no_rule():
    class Tilt(fg.Factor):
        def __init__(self, state):
            super().__init__(state=state)
            self.log_density, self.prior = lambda state: np.log(1.0 + 2.0 * state), 0.5

    g = fg.Graph()
    g.add(Tilt(g.discrete("s", 2)))
    assert g.factors[0].has.names == ["log_density"]
    np.testing.assert_allclose(fg.infer(g, compiled=False)["s"].probs, [0.25, 0.75])


def test_a_plan_solves_for_the_child_of_any_node_that_names_its_mean_port():
    class Step(fg.Factor):
        child, linear, mean_port = "change", True, "push"

        def forward(self, push):
            return push + Gaussian.noise(np.eye(1))

    def gain(dynamics):
        g = fg.Graph()
        x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
        g.add(dynamics(x, u), Cost(x, weight=1.0), Cost(u, weight=1.0))
        return fg.plan(g, u, 4, start={"x": [1.0]}, compiled=False).gain

    np.testing.assert_allclose(
        gain(lambda x, u: Step(change=x - x.prev, push=affine(u.prev))),
        gain(lambda x, u: Normal(x, x.prev + u.prev, cov=1.0)),
    )
