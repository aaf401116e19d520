"""Drivers use any schedule through the queries that it declares."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import optimize, stats

import factorgraph as fg
from factorgraph import schedules
from factorgraph.data.problem import Problem
from factorgraph.nodes import Categorical, Cost, Normal
from factorgraph.schedules.base import QUERIES
from factorgraph.schedules.custom import Scan, Send

READINGS = np.random.default_rng(0).normal(size=(2, 30))
READINGS = READINGS[0].cumsum() + READINGS[1]


@dataclass(frozen=True)
class EvidenceOnly(schedules.Schedule):
    def bind(self, problem):
        return schedules.Filter().bind(problem)


@dataclass(frozen=True)
class WithJoints(schedules.Schedule):
    smooths = True

    def bind(self, problem):
        return schedules.JunctionTree().bind(problem)

    def bind_joint(self, problem, refs):
        return self.bind(problem)


def walk():
    g = fg.Graph()
    x, y = g.real("x", 1, over="time"), g.real("y", 1, over="time")
    R = fg.Parameter("R", 3.0)
    return g.add(Normal(x.first, 0.0, cov=1.0), Normal(x, x.prev, cov=1.0), Normal(y, x, cov=R))


@pytest.mark.parametrize(
    ("schedule", "answered"),
    [
        (schedules.ForwardBackward(), "marginals joints best samples statistics"),
        (schedules.Filter(), "marginals joints statistics"),
        (schedules.Exact(), "marginals joints best samples"),
        (schedules.JunctionTree(), "marginals joints best samples"),
        (schedules.Loopy(), "marginals joints best"),
        (schedules.Particles(), "marginals joints"),
        (schedules.Edited(schedules.Filter(), list), "marginals joints"),
        (schedules.Iterated(), ""),
        (EvidenceOnly(), "marginals"),
    ],
)
def test_a_schedule_answers_the_queries_that_it_declares_and_refuses_the_rest(schedule, answered):
    g = walk()
    problem = Problem.read(g, {"y": READINGS[:3]}, compiled=False)
    arguments = {"joints": [[g["x"], g["x"].prev]], "samples": [2, 0]}
    for query in QUERIES.keys() - {"step"}:
        assert schedule.answers(query) == (query in answered.split())
        ask = getattr(schedule, QUERIES[query])
        if schedule.answers(query):
            ask(problem, *arguments.get(query, ()))
        else:
            with pytest.raises(fg.ScheduleError, match=r"Use |fg\."):
                ask(problem, *arguments.get(query, ()))


@pytest.mark.parametrize(
    "schedule",
    [schedules.Filter(), schedules.Edited(schedules.Filter(), list), EvidenceOnly(), WithJoints()],
)
def test_any_schedule_with_an_evidence_fits(schedule):
    y, steps = READINGS[:12], np.arange(12)

    def loss(R):
        cov = np.minimum.outer(steps, steps) + 1 + R * np.eye(12)
        return -stats.multivariate_normal(cov=cov).logpdf(y)

    best = optimize.minimize_scalar(loss, bounds=(0.01, 10), options={"xatol": 1e-8})
    fit = fg.fit(walk(), {"y": y}, schedule, compiled=False)
    assert fit["R"] == pytest.approx(best.x, rel=1e-3)
    assert fit.log_evidence == pytest.approx(-best.fun)


def test_a_written_schedule_fits_probabilities_that_it_reads_by_name():
    def count(kit):
        inputs = [kit.parameter("p"), kit.data("s")]
        return [
            Scan("case", [Send("score", lambda p, s: np.log(p[s]), inputs, kit.evidence, add=True)])
        ]

    g = fg.Graph()
    g.add(Categorical(g.discrete("s", 3, over="case"), fg.Parameter("p", [0.5, 0.25, 0.25])))
    fit = fg.fit(g, {"s": [0, 1, 1, 2, 2, 2, 2, 2]}, schedules.Written(count), compiled=False)
    assert fit["p"] == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=1e-4)
    assert fit.converged


@pytest.mark.parametrize(
    "inference", [schedules.Filter(), schedules.Exact(), schedules.Loopy(), WithJoints()]
)
def test_any_schedule_with_joints_serves_a_path_integral(inference):
    g = fg.Graph()
    x, u = g.real("x", 1, over="time"), g.input("u", 1, over="time")
    g.add(Normal(x, x.prev + u.prev, cov=0.5), Cost(x), Cost(u))
    paths = fg.plan(g, u, 2, 3.0, schedules.PathIntegral(inference), compiled=False)
    assert paths.action == pytest.approx([-3 / 2.5])  # the mean of u, given that 3 + u + noise ~ 0
    with pytest.raises(fg.ScheduleError, match="joint beliefs"):
        schedules.PathIntegral(EvidenceOnly())


def test_a_part_that_a_result_lacks_is_refused_with_what_to_read():
    g = walk()
    g.add(Categorical(g.discrete("s", 2), [0.5, 0.5]))
    post = fg.infer(g, {"y": READINGS[:3]}, compiled=False)
    for result, part, cure in [
        (post["s"], "mean", r"'s' is discrete.*\.probs"),
        (post["x"], "probs", r"'x' is real.*\.mean"),
        (post, "free_energy", "Variational"),
    ]:
        with pytest.raises(AttributeError, match=cure):
            getattr(result, part)


def test_a_fit_sees_through_the_noise_of_particles():
    g = fg.Graph()
    s, y = g.discrete("s", 2, over="time"), g.real("y", 1, over="time")
    g.add(
        Categorical(s.first, [0.5, 0.5]),
        Categorical(s, fg.select([[0.8, 0.2], [0.2, 0.8]], s.prev)),
        Normal(y, fg.select([[0.0], [3.0]], s), cov=fg.Parameter("R", 9.0)),
    )
    data = {"y": fg.sample(g, sizes={"time": 30}, parameters={"R": 1.0}, seed=0)["y"]}
    fit = fg.fit(g, data, schedules.Particles(100), iterations=6, tol=0)
    reached = fg.infer(g, data, parameters=fit, compiled=False).log_evidence
    assert reached > fg.fit(g, data, compiled=False).log_evidence - 0.5
    assert not fit.exact
