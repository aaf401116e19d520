"""Pictures hold the numbers and names that they claim to."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose
from stepped import STICKY, cart, hmm, readings, switching

import factorgraph as fg
from factorgraph import models, plots, schedules
from factorgraph.nodes import Categorical, Normal, Table
from factorgraph.plots import drawing
from factorgraph.plots.diagram import Diagram


@pytest.fixture(autouse=True)
def closed():
    yield
    plt.close("all")


def texts(ax):
    return [text.get_text() for text in ax.texts]


def test_a_band_is_the_mean_and_two_deviations_at_the_datas_times():
    days = pd.date_range("2021-03-01", periods=9)
    belief = fg.infer(cart(), {"y": pd.Series(readings(9), days)})["x"]
    _, ax = belief.plot()
    assert ax.get_ylabel() == "x[vel]"
    assert list(ax.lines[0].get_xdata()) == list(days)
    assert_allclose(ax.lines[0].get_ydata(), belief.mean[:, 1])
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert_allclose(top, (belief.mean + 2 * belief.std)[:, 1].max())


@pytest.mark.parametrize("truth", [[[1, 2], [3, 4]], [2, 4]])
def test_the_truth_is_that_of_the_chosen_component(truth):
    ax = fg.infer(cart(), {"y": readings(2)})["x"].plot(components=["vel"], truth=truth)
    assert list(ax.lines[-1].get_ydata()) == [2, 4]


def test_a_lone_band_is_in_a_legend_only_if_it_has_a_label():
    belief, ax = fg.infer(cart(), {"y": readings(2)})["x"], plt.subplots()[1]
    assert belief.plot(ax, components="vel").get_legend() is None
    legend = belief.plot(ax, label="smoothed").get_legend()
    assert [text.get_text() for text in legend.texts] == ["smoothed x[pos]", "smoothed x[vel]"]


def test_flat_steps_are_left_blank():
    belief = fg.infer(cart(prior=False), {"y": readings(5)}, schedules.Filter())["x"]
    drawn = belief.plot(components=["vel"]).lines[0].get_ydata()
    assert list(np.isnan(drawn)) == [True, False, False, False, False]


def test_mode_probabilities_are_stacked_by_name():
    belief = fg.infer(hmm(), {"y": readings(6)})["s"]
    ax = belief.plot(truth=["low"] * 6)
    assert [text.get_text() for text in ax.get_legend().texts] == ["low", "high"]
    assert_allclose(ax.collections[0].get_paths()[0].vertices[:, 1].max(), belief.probs[:, 0].max())
    assert_allclose([bar.get_height() for bar in belief.plot(time=2).patches], belief.probs[2])


def test_a_collapse_is_drawn_over_the_mixture_that_it_replaced():
    step = fg.start(switching(), {"y": [0, 0, 3, 1]}).until(edge="collapsed")
    areas = [np.trapezoid(*line.get_xydata().T[::-1]) for line in step.plot()[1].lines]
    assert len(areas) == 4 + 2
    assert_allclose([sum(areas[:4]), sum(areas[4:])], 1, atol=0.01)


def test_convergence_shows_the_values_and_their_changes():
    values, changes = plots.plot_convergence([5.0, 3.0, 2.5])
    assert_allclose(values.lines[0].get_ydata(), [5, 3, 2.5])
    assert_allclose(changes.lines[0].get_ydata(), [2, 0.5])


def test_unrolling_writes_out_each_step_with_no_shape_on_another():
    diagram = Diagram(switching().template, 4)
    assert (len(diagram.variables), len(diagram.factors), len(diagram.links)) == (12, 12, 25)
    pairs = itertools.combinations([*diagram.variables, *diagram.factors], 2)
    assert min(np.linalg.norm(a.xy - b.xy) for a, b in pairs) > 0.6


def test_no_text_covers_another_in_a_crowded_graph():
    ax = models.Mosaic(np.ones((9, 2)).cumsum(0) ** 2, 0.01, 200.0, system="bayes").graph.draw()
    boxes = [text.get_window_extent().padded(-2) for text in ax.texts if text.get_text()]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))


def test_a_link_over_two_steps_goes_round_the_step_between():
    g = fg.Graph()
    x = g.real("x", 1, over="time")
    diagram = Diagram(g.add(Normal(x, x.prev + x.lag(2), cov=1.0)).template, 4)
    for link, shape in itertools.product(diagram.links, diagram.variables):
        inside = (abs(link.along(np.linspace(0, 1, 99)) - shape.xy) < shape.half).all(-1)
        assert inside.any() == (shape is link.variable)


def test_a_plate_unrolls_by_its_indices():
    g = fg.Graph()
    v = g.discrete("v", 2, over="site")
    g.add(Table([v.at([0, 1, 2]), v.at([1, 2, 0])], np.ones((2, 2))))
    links = Diagram(g.template, {"site": 3}).links
    assert [link.variable.label for link in links] == [f"v[{i}]" for i in (0, 1, 1, 2, 2, 0)]


def test_the_order_on_the_links_is_the_order_of_the_run():
    run = fg.start(cart(), {"y": readings(3)}, schedules.Filter())
    steps = list(run)
    number = 1 + next(i for i, step in enumerate(steps) if "x.prev" in step.edge)
    assert str(number) in texts(run.draw(3))
    assert "prev" in texts(cart().draw())


def test_names_are_not_read_as_mathematics():
    g = fg.Graph()
    g.add(Normal(g.real(r"$\oops$", [r"_$\no$"], over="time"), 0.0, cov=1.0))
    for ax in (g.draw(), fg.infer(g, sizes={"time": 2})[r"$\oops$"].plot()):
        ax.figure.canvas.draw()
    assert "oops" in ax.get_ylabel()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda post: cart().draw(10**6), "limit"),
        (lambda post: cart().draw({"tme": 2}), "Did you mean 'time'"),
        (lambda post: cart().draw(2, schedules.Filter()), "bind it first"),
        (lambda post: post["x"].plot(components=["ve"]), "Did you mean 'vel'"),
        (lambda post: post["x"].plot(truth=np.zeros(9)), "9 rows"),
    ],
)
def test_a_bad_request_is_refused(call, complaint):
    with pytest.raises(fg.FactorGraphError, match=complaint):
        call(fg.infer(cart(), {"y": readings(3)}))


def run_of(factor_on):
    g = fg.Graph()
    return fg.start(g.add(factor_on(g)), sizes={"time": 2}, compiled=False)


@pytest.mark.parametrize(("size", "note"), [(40, ""), (900, "\nonly the largest 512 of 900")])
def test_a_late_state_is_drawn_and_named(size, note):
    probs = np.where(np.arange(size) == size - 5, 0.8, 0.2 / (size - 1))
    ax = run_of(lambda g: Categorical(g.discrete("s", size, "time"), probs)).step().plot()
    assert_allclose(max(bar.get_height() for bar in ax.patches), 0.8)
    assert (ax.get_title(), texts(ax)) == (f"probs(s){note}", [f"{size - 5}: 0.8"])


def test_every_component_is_drawn():
    def prediction(size):
        run = run_of(lambda g: Normal(g.real("x", size, "time"), np.arange(size), cov=1.0))
        return run.until(edge="Normal(x)").plot()

    assert [ax.get_title() for ax in prediction(6)] == [f"x[{k}]" for k in range(6)]
    assert_allclose(prediction(20).lines[0].get_ydata(), np.arange(20))


def test_a_conditional_table_is_drawn_as_it_was_written_and_a_replacement_is_marked():
    run = fg.start(hmm(), {"y": readings(3)})
    ax = run.until(edge="Categorical(s | s.prev)").plot()
    assert ax.get_title() == "P(s | s.prev)"
    assert_allclose([bar.get_height() for bar in ax.patches], np.transpose(STICKY).ravel())
    run.until(edge="forward")
    assert run.replace(probs=[0.5, 0.5]).plot().get_title() == "probs(s)\nreplaced"


def test_a_grid_is_laid_out_level():
    g, sites = fg.Graph(), np.arange(9).reshape(3, 3)
    v = g.discrete("v", 2, over="site")
    ends = np.r_[sites[:, :-1].ravel(), :6], np.r_[sites[:, 1:].ravel(), 3:9]
    diagram = Diagram(g.add(Table(list(map(v.at, ends)), np.ones((2, 2)))).template, {"site": 9})
    one, other = (np.array([diagram.variables[k].xy for k in own]) for own in ends)
    assert abs(one - other).min(1).max() < 0.2


def test_a_missing_reading_is_not_shaded():
    ax = fg.start(cart(), {"y": [0.0, np.nan, 1.0]}).draw(3)
    grey = [x for x in ax.patches if to_hex(x.get_facecolor()) == drawing.FILLS["observed"]]
    assert len(grey) == 2
