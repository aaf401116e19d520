"""The exported page, in a real browser: it shows the run's numbers, and leads to its faults."""

import functools
import html
import itertools
import json
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from browser import LAPTOP, PHONE, Browser, chromium
from numpy.testing import assert_allclose
from stepped import cart, readings, switching

import factorgraph as fg
from factorgraph import nodes, schedules
from factorgraph.nodes import Categorical, Normal
from factorgraph.schedules.debugging.page import content

MARKUP = "</script><b>x</b><!--"
#: What a reader sees of the tables in some part of the page: captions, headings and rows.
TABLES = """(query) => [...document.querySelectorAll(`${query} table`)].map((table) => ({
    caption: table.caption?.textContent ?? "",
    head: [...table.tHead.rows[0].cells].map((x) => [...x.childNodes].map((y) => y.textContent)),
    rows: [...table.tBodies[0].rows].map((row) => [...row.cells].map((x) => x.textContent)),
}))"""
#: Steps through the whole page by its keys, and notes what each message looks like.
WALK = f"""(count) => Array.from({{length: count}}, (_, i) => {{
    document.dispatchEvent(new KeyboardEvent("keydown", {{key: i ? "ArrowRight" : "m"}}));
    const find = (query) => document.querySelector(query), box = find("#graph");
    return {{
        title: find("#title").textContent,
        tables: ({TABLES})("#result"),
        bottom: find("#result td, #result .note").getBoundingClientRect().bottom,
        width: Math.max(document.documentElement.scrollWidth, innerWidth
            + find("main").scrollWidth - find("main").clientWidth),
        arrows: document.querySelectorAll("#graph .arrow").length,
        letters: 12 * box.width.baseVal.value / box.viewBox.baseVal.width,
        broken: /NaN|undefined|Infinity/.test(find("#message").innerText
            + [...document.querySelectorAll("svg")].map((x) => x.innerHTML)),
    }};
}})"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if chromium() is None:
        pytest.skip("chromium is not on the PATH")
    found = Browser(tmp_path_factory.mktemp("browser"))
    yield found
    found.close()


def outlier(length=8, at=5, **options):
    y = readings(length)
    y[2], y[at] = np.nan, 70.0
    return fg.start(switching(), {"y": y}, **{"compiled": False} | options)


def stream():
    live = fg.stream(switching(), lag=1, compiled=False)
    for y in readings(4):
        live.update({"y": y})
    return fg.start(live, {"y": 0.5})


def lawn(schedule=None):
    g = fg.Graph()
    rain, hose, wet, slip = (g.discrete(x, ["no", "yes"]) for x in ("rain", "hose", "wet", "slip"))
    soaked = [[[0.98, 0.02], [0.1, 0.9]], [[0.2, 0.8], [0.01, 0.99]]]
    g.add(Categorical(rain, [0.8, 0.2]), Categorical(hose, [0.6, 0.4]))
    g.add(Categorical(wet, fg.select(soaked, rain, hose)))
    g.add(Categorical(slip, fg.select([[0.9, 0.1], [0.3, 0.7]], wet)))
    return fg.start(g, {"slip": "yes"}, schedule, compiled=False)


def grid():
    g, sites = fg.Graph(), np.arange(9).reshape(3, 3)
    v = g.discrete("v", ["down", "up"], over="site")
    pairs = [v.at(np.r_[sites[:, :-1].ravel(), sites[:-1].ravel()])]
    pairs += [v.at(np.r_[sites[:, 1:].ravel(), sites[1:].ravel()])]
    g.add(nodes.Table(pairs, [[2, 1], [1, 2]]), nodes.Table(v, [1, 1.2]))
    return fg.start(g, {"v": ["down"] + [None] * 8}, schedules.Loopy(3, tol=0), compiled=False)


def mixture():
    g = fg.Graph()
    z, y = g.discrete("z", 2, "point"), g.real("y", 1, "point")
    w, cluster = g.random("w"), g.random("cluster", over="component")
    g.add(nodes.Dirichlet(w, 1.0), Categorical(z, w), nodes.Regression(y, fg.select(cluster, z)))
    g.add(nodes.NormalWishart(cluster, mean=0.0, precision=0.01, dof=3, scatter=1.0))
    how = schedules.Variational(iterations=2, tol=0)
    return fg.start(g, {"y": [0.1, 0.5, 3.0]}, how, compiled=False)


def plan(start=(2.0, 0.0)):
    g = fg.Graph()
    x, u = g.real("x", ["pos", "vel"], over="time"), g.input("u", ["force"], over="time")
    A, B = np.array([[1, 0.2], [0, 1]]), np.array([[0], [0.2]])
    g.add(Normal(x, A @ x.prev + B @ u.prev, cov=0.01), nodes.Cost(x), nodes.Cost(u))
    return fg.start_plan(g, u, 4, start and {"x": start}, compiled=False)


RUNS = {
    "chain": outlier,
    "stream": stream,
    "junction tree": lawn,
    "sum-product": lambda: lawn(schedules.SumProduct()),
    "loopy": grid,
    "variational": mixture,
    "plan": plan,
}


@functools.cache
def exported(case):
    """Return the text of a run's page, and the steps and the result that the run then gives."""
    run = RUNS[case]()
    text = run.page().text
    assert run.last is None
    return text, list(run), run.finish()


def number(text):
    return float(text.replace("∞", "inf"))


def numbers(text):
    return [float(each) for each in re.findall(r"-?\d[\d.]*(?:e[-+]?\d+)?", text.split(": ")[1])]


def tables(browser, query):
    return browser.evaluate(f"({TABLES})({json.dumps(query)})")


def part_named(message, name):
    if name == "weight" or name.startswith("P("):
        return np.exp(message["log_weight"])
    if name == "sd":
        return message["mean"].copy(data=np.sqrt(np.diagonal(message["cov"].values, 0, -2, -1)))
    return message[name]


def picked(array, labels):
    """Return the entry with some labels by dimension; the others must have only one."""
    index = {dim: list(map(str, array[dim].values)).index(x) for dim, x in labels.items()}
    return array.isel(index).item()


def shown_and_true(table, message):
    """Yield each number of a table, and the entry of the message that its labels name."""
    head, caption = [each[0] for each in table["head"]], table["caption"]
    count = sum(1 for _ in itertools.takewhile(lambda name: name in message.dims, head))
    for k, row in enumerate(table["rows"]):
        for j, text in enumerate(row):
            if "edge" in message.dims and head[j] == "after":
                assert row[0].endswith(message["variable"].values[k])
                yield text, picked(message["probs"][k], {"state": table["head"][j][1]})
            elif "edge" not in message.dims and j >= count:
                name = caption if caption.startswith("P(") else re.split(r",| of ", caption)[0]
                part, labels = (
                    part_named(message, name or head[j]),
                    dict(zip(head, row[:count], strict=False)),
                )
                if caption:
                    (across,) = (d for d in part.dims if d not in labels and part.sizes[d] > 1)
                    labels[across] = head[j]
                yield text, picked(part, labels)


def drawn(step):
    """Tell whether a step takes an edge of the graph; the first sweep's start is no part of it."""
    return step.links and not step.sender.startswith("Start(")


@pytest.mark.parametrize("case", RUNS)
def test_every_message_shows_its_numbers_first_and_its_way_at_both_widths(browser, case):
    text, steps, _ = exported(case)
    walks, compared = [], 0
    for width, height in (LAPTOP, PHONE):
        browser.open(text, (width, height))
        assert browser.evaluate("document.documentElement.scrollWidth") <= width
        walks.append(seen := browser.evaluate(f"({WALK})({len(steps)})"))
        assert [each["title"] for each in seen] == [step.title for step in steps]
        assert max(each["width"] for each in seen) <= width
        assert max(each["bottom"] for each in seen) < height / 1.5
        assert min(each["letters"] for each in seen) >= 10
        assert not any(each["broken"] for each in seen)
        assert all(each["arrows"] for each, step in zip(seen, steps, strict=True) if drawn(step))
    for wide, narrow, step in zip(*walks, steps, strict=True):
        assert wide["tables"] == narrow["tables"]
        pairs = [pair for table in wide["tables"] for pair in shown_and_true(table, step.message)]
        assert pairs or not step.message
        assert_allclose(
            [number(x) for x, _ in pairs], [x for _, x in pairs], 5e-4, err_msg=step.title
        )
        compared += len(pairs)
    assert compared > 2 * len(steps)


def readout(browser, title, position):
    """Return what a chart of the overview says at a position, found by the keyboard."""
    figures = "[...document.querySelectorAll('#overview figure')]"
    chart = f"{figures}.find((x) => x.querySelector('h3').textContent === {json.dumps(title)})"
    browser.evaluate(f"{chart}.querySelector('.plot').focus()")
    browser.press("Home", *["ArrowRight"] * position)
    return browser.evaluate(f"{chart}.querySelector('output').textContent")


#: For each run, a chart of its overview, a position, and the numbers there in its result.
CHARTS = {
    "chain": ("x, belief", 5, lambda post: [post["x"].mean[5, 0], post["x"].std[5, 0]]),
    "stream": ("s, belief", 1, lambda post: post.window["s"].probs[1]),
    "loopy": ("v, belief", 4, lambda post: post["v"].probs[4]),
    "variational": ("Free energy", 1, lambda post: [post.free_energy[1]]),
    "plan": ("gain", 1, lambda policy: policy.gain[1, 0]),
}


@pytest.mark.parametrize("case", CHARTS)
def test_the_overview_holds_the_result_that_the_run_then_reaches(browser, case):
    (text, _, result), (title, position, expected) = exported(case), CHARTS[case]
    for size in (LAPTOP, PHONE):
        browser.open(text, size)
        assert_allclose(numbers(readout(browser, title, position)), expected(result), 5e-4)


@pytest.mark.parametrize("size", [LAPTOP, PHONE])
def test_an_outlier_is_named_at_once_and_a_click_leads_to_its_message(browser, size):
    run = outlier()
    browser.open(exported("chain")[0], size)
    step = run.until(schedules.Surprising(10))
    miss = abs(step.message["innovation"]).min().item()
    assert f"{miss:.3g} standard deviations" in browser.text("#findings li")
    browser.click("#findings button")
    assert (browser.text("#title"), browser.text("#readings strong")) == (step.title, "y = 70")
    before = step.inputs["Normal(x | x.prev, s) -> x"]["mean"].values.ravel()
    assert_allclose(
        [number(row[4]) for row in tables(browser, "#beliefs")[0]["rows"]], before, 5e-4
    )
    browser.press("o")
    browser.click("#overview .plot", across=0.73)
    assert browser.text("#title") == step.title
    browser.press("o")
    assert readout(browser, "x, belief", 3).startswith("time 3:")
    browser.press("Enter")
    assert browser.text("#title") == run.until(edge="belief(x)", time=3).title


def test_the_address_keeps_the_place_through_a_reload_and_the_back_button(browser):
    text, steps, _ = exported("chain")
    browser.open(text, address="#12")
    titles = [step.title for step in steps]
    assert browser.text("#title") == titles[11]
    browser.press("ArrowRight", "ArrowRight", "PageDown")
    browser.evaluate("new Promise((done) => setTimeout(done, 400))")
    assert browser.evaluate("location.hash") == "#24"
    browser.click(".chip", "this edge")
    assert "follow=" in browser.evaluate("location.hash")
    # From within, since the browser's own reload could overtake the news of that address.
    browser.load("Runtime.evaluate", expression="location.reload()")
    assert (browser.text("#title"), browser.text("[aria-pressed=true].chip")) == (
        titles[23],
        "this edge",
    )
    browser.press("o")
    browser.evaluate("history.back(); new Promise((done) => onhashchange = () => done())")
    assert browser.each("#message", "e.hidden") == [False]
    browser.open(text, address="#9999&follow=link-70-x&find=%28")
    assert browser.text("#title") == titles[-1]


def test_a_search_narrows_the_list_and_the_arrows_keep_to_it(browser):
    run = outlier(14)
    browser.open(run.page().text)
    wanted = [step.title for step in run if step.position == {"time": 1} and "predict" in step.rule]
    browser.press("/", *"Predict time 1", "Enter")
    assert browser.each(".row", "e.title") == wanted
    browser.press("End")
    assert browser.text("#title") == wanted[-1]
    browser.press("Escape", "/", *"#7", "Enter")
    assert browser.text("#count").startswith("7 of")


def test_a_grid_is_drawn_member_by_member_and_one_can_be_followed(browser):
    text, steps, post = exported("loopy")
    browser.open(text)
    beliefs = [step.message.swap_dims(edge="variable") for step in steps if step.edge == "beliefs"]
    up = post["v"].probs.values[4, 1]
    assert f"v[4] up {up:.2f}" in browser.each("#graph .node title")
    assert browser.each("#evidence button") == ["v[0] = down"]
    assert_allclose(numbers(readout(browser, "Largest change", 2)), post.residual, 5e-4)
    browser.click("#graph .node", "v[4]")
    assert tables(browser, "#result")[0]["rows"][0][0].endswith("v.at(4)")
    first = next(each for each in beliefs if "v.at(4)" in each["variable"])
    browser.evaluate("document.querySelector('#history .plot').focus()")
    browser.press("Home")
    assert_allclose(
        numbers(browser.text("#history output")), first["probs"].sel(variable="v.at(4)"), 5e-4
    )
    narrow = browser.each("#graph", "e.getBoundingClientRect().width")[0]
    browser.click("#zoom-in")
    assert browser.each("#graph", "e.getBoundingClientRect().width")[0] > 1.2 * narrow


def test_a_tree_names_its_evidence_keeps_its_tables_and_builds_each_belief(browser):
    text, _, post = exported("junction tree")
    browser.open(text)
    assert browser.each("#evidence button") == ["slip = yes"]
    wet = post["wet"].probs.values
    assert_allclose([number(x) for _, x in tables(browser, ".cards")[2]["rows"]], wet, 5e-4)
    browser.press("m")
    (table,) = (x for x in tables(browser, "#reads") if x["caption"] == "P(wet | rain, hose)")
    assert table["rows"][0] == ["no", "no", "0.98", "0.02"]
    browser.open(exported("sum-product")[0])
    browser.press("/", *"slip wet sum-product inward", "Enter", "End")
    prior = [0.5272, 0.4728]
    assert_allclose(
        list(map(number, tables(browser, "#beliefs")[0]["rows"][0][1:5])), [*wet, *prior], 5e-4
    )
    assert browser.each("#graph .arrow", "e.classList[1]") == ["to-variable"]
    browser.press("Escape", "ArrowRight")
    assert browser.each("#graph .arrow", "e.classList[1]") == ["to-factor"]


def test_a_gap_is_drawn_as_missing_and_a_replaced_message_is_marked(browser):
    run = outlier()
    step = run.until(edge="Normal(y | x)", time=5)
    run.replace(cov=1e4)
    browser.open(run.page().text)
    assert browser.each("#graph .missing title") == ["y[2] missing"]
    assert len(browser.each("#graph .observed")) == 7
    assert "surprising" not in browser.each("#findings .badge")
    browser.press("n")
    assert (browser.text("#title"), browser.text(".flag .badge")) == (step.title, "replaced")
    assert tables(browser, "#result")[0]["rows"][0][3] == "100"


def test_a_late_state_every_component_and_a_far_mean_are_all_shown(browser):
    g, probs = fg.Graph(), np.where(np.arange(40) == 35, 0.8, 0.2 / 39)
    s, x = g.discrete("s", 40, "time"), g.real("x", 6, "time")
    g.add(Categorical(s, probs), Normal(x, 1e9 + np.arange(6) / 8, cov=1e-4))
    browser.open(fg.start(g, sizes={"time": 1}, compiled=False).page().text, address="#1")
    assert ["35", "0.8"] in [row[:2] for row in tables(browser, "#result")[0]["rows"]]
    assert "35: 0.8" in browser.each("#plots text")
    browser.click("#result button", "Show all")
    assert len(tables(browser, "#result")[0]["rows"]) == 40
    browser.press("/", *"predict", "Enter")
    assert browser.each("#plots h3") == [f"x[{k}]" for k in range(6)]
    assert tables(browser, "#result")[0]["rows"][5][1] == "1000000000.625"


def test_a_plan_shows_its_path_and_without_a_start_no_action(browser):
    text, _, policy = exported("plan")
    browser.open(text)
    assert_allclose(numbers(readout(browser, "x, path", 2)), policy.path["x"][2], 5e-4)
    facts = dict(zip(browser.each(".facts dt"), browser.each(".facts dd"), strict=True))
    assert_allclose(
        [float(facts[x]) for x in ("First u", "Expected cost")], [*policy.action, policy.cost], 1e-4
    )
    run = plan(None)
    browser.open(run.page().text)
    assert "First u" not in browser.each(".facts dt")
    assert [step.edge for step in run][-1] == "cost to go"
    assert_allclose(run.finish().gain, policy.gain)


def test_a_long_run_has_all_its_overview_and_the_messages_around_its_faults(browser, monkeypatch):
    monkeypatch.setattr("factorgraph.schedules.debugging.page.overview.MOST_POINTS", 50)
    y = pd.Series(0.3 * readings(200), pd.date_range("2020-01-01", periods=200))
    y.iloc[150] = 40.0
    run = fg.start(cart(), {"y": y}, schedules.Filter(), compiled=False)
    browser.open(run.page(limit=9).text)
    assert_allclose(numbers(readout(browser, "y, readings", 37))[1], 40)
    browser.press("Enter")
    assert browser.text("#title") == run.until(schedules.Surprising(10)).title
    assert "y[150] 40" in browser.each("#graph .node title")
    browser.press("o")
    readout(browser, "y, readings", 20)
    browser.press("Enter")
    assert "run.until(time=80)" in browser.text("#notice")


def test_a_batch_shows_the_member_with_the_fault_and_its_own_readings(browser):
    y = xr.DataArray(np.zeros((6, 3)), dims=["run", "time"])
    y[5, 1] = 30.0
    browser.open(fg.start(cart(), {"y": y}, schedules.Filter(), compiled=False).page().text)
    assert "y, run 5, readings" in browser.each("#overview h3")
    assert "4 of the 6 series of y" in browser.text("#overview")
    browser.press("n")
    assert "y[1] 30" in browser.each("#graph .node title")


def test_a_run_with_no_result_still_has_its_page(browser):
    g = fg.Graph()
    s = g.discrete("s", 2, over="time")
    g.add(Categorical(s.first, [1, 0]), Categorical(s, fg.select(np.eye(2), s.prev)))
    run = fg.start(g, {"s": [0, None, 1]}, compiled=False)
    browser.open(run.page().text)
    with pytest.raises(fg.FactorGraphError) as caught:
        run.finish()
    assert browser.text("#findings li") == f"error{caught.value}"
    browser.press("m", "End")
    assert browser.text("#title")


def test_names_stay_text_and_the_page_runs_in_a_notebooks_frame(browser):
    g = fg.Graph()
    s = g.discrete("s", ["<b>", "/* SCRIPTS */"], over="time")
    x, y = g.real(MARKUP, ["<b>"], over="time"), g.real("y", 1, over="time")
    g.add(Categorical(s, [0.5, 0.5]), Normal(x, x.prev, cov=fg.select([0.1, 4], s)))
    run = fg.start(g.add(Normal(y, x, cov=0.5)), {"y": [np.nan, 0, 1]}, compiled=False)
    page, titles = run.page(), [step.title for step in run]
    browser.open(page.text)
    assert f"{MARKUP}[0]" in browser.each("#graph .node title")
    assert {"<b>", "/* SCRIPTS */"} <= set(browser.each(".legend"))
    assert [each["title"] for each in browser.evaluate(f"({WALK})({len(titles)})")] == titles
    assert browser.each("b") == []
    # The frame is sandboxed, so it has to report for itself.
    report = """<script>for (const key of ["m", "End"]) document.dispatchEvent(new KeyboardEvent(
        "keydown", {key})); parent.postMessage(document.title, "*")</script>"""
    listen = "<script>heard = new Promise((done) => onmessage = (x) => done(x.data))</script>"
    browser.open(listen + type(page)(page.text + report)._repr_html_())
    assert browser.evaluate("heard") == titles[-1]


def held(page):
    found = re.search(r'<script id="run" type="application/json">(.*?)</script>', page.text)
    return [step["title"] for step in json.loads(found[1])["steps"]]


def test_the_page_is_one_file_that_asks_for_nothing_and_leaves_the_run_alone(tmp_path):
    run = fg.start(cart(), {"y": np.zeros(30)}, compiled=False)
    last = run.until(time=20)
    page = run.page(tmp_path / "run.html", limit=7)
    assert (tmp_path / "run.html").read_text("utf-8") == page.text
    assert not re.search(r"https?:|src=|href=|@import|url\(", page.text)
    assert html.unescape(re.search('srcdoc="(.*?)"', page._repr_html_(), re.S)[1]) == page.text
    assert run.last.sent is last.sent
    assert held(page) == [last.title, *(run.step().title for _ in range(6))]
    with pytest.raises(fg.DataError, match="limit"):
        run.page(limit=20_001)


def test_a_page_of_large_messages_ends_early_and_says_so(monkeypatch):
    monkeypatch.setattr(content, "MOST_NUMBERS", 100)
    page = fg.start(cart(), {"y": np.zeros(9)}, compiled=False).page()
    assert 1 < len(held(page)) < 9
    assert f"holds {len(held(page))} of its messages" in page.text
