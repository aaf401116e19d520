"""How long a page of 20,000 messages takes to write, to open, to step and to search.

It needs chromium. With a folder as its argument, it saves the manual's pictures there instead.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import factorgraph as fg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from browser import LAPTOP, PHONE, Browser
from stepped import switching

MESSAGES = 20_000
#: The milliseconds of each action, up to the end of the layout that it causes.
TIMED = """(actions) => actions.map(([key, text]) => {
    const began = performance.now(), search = document.querySelector("#search");
    if (key) document.dispatchEvent(new KeyboardEvent("keydown", {key}));
    else if (text) Object.assign(search, {value: text}).dispatchEvent(new Event("input"));
    else document.querySelector(".chip:last-child").click();
    document.body.getBoundingClientRect();
    return performance.now() - began;
})"""
PAINTED = "new Promise((r) => requestAnimationFrame(() => setTimeout(() => r(performance.now()))))"
ACTIONS = {
    "step": [("ArrowRight", "")] * 100 + [("PageDown", "")] * 100,
    "search, each letter": [("", "predict time 1500"[:k]) for k in range(1, 18)] + [("Escape", "")],
    "follow a variable, then step": [("", "")] + [("ArrowRight", "")] * 50,
}


def with_outlier(length):
    spread = np.where(np.arange(length) // 6 % 2, 2.0, 0.3)
    y = np.cumsum(spread * np.random.default_rng(1).normal(size=length))
    y[5] = np.nan
    y[2 * length // 3] += 75
    return fg.start(switching(), {"y": y})


def measure(browser):
    began = time.process_time()
    text = with_outlier(MESSAGES // 10).page(limit=MESSAGES).text
    print(f"Written in {time.process_time() - began:.1f} s of CPU time, {len(text) / 1e6:.1f} MB")
    timed(browser, text)


def timed(browser, text):
    def used():
        metrics = browser.call("Performance.getMetrics")["metrics"]
        return 1e3 * next(each["value"] for each in metrics if each["name"] == "ProcessTime")

    for size in (LAPTOP, PHONE):
        browser.open("")
        browser.call("Performance.enable")
        began = used()
        browser.open(text, size)
        opened = f"painted after {browser.evaluate(PAINTED):.0f} ms, {used() - began:.0f} of CPU"
        print(f"{size[0]} pixels, {browser.text('#count')}: {opened}")
        browser.press("m")
        for name, actions in ACTIONS.items():
            began, times = used(), browser.evaluate(f"({TIMED})({json.dumps(actions)})")
            print(
                f"  {name:30} median {np.median(times):5.1f} ms, slowest {max(times):5.1f}, "
                f"mean CPU {(used() - began) / len(times):5.1f}"
            )


def pictures(browser, folder):
    browser.open(with_outlier(24).page().text)
    browser.picture(folder / "overview.png")
    browser.press("n")
    browser.picture(folder / "page.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        opened = Browser(scratch)
        try:
            if sys.argv[1:]:
                pictures(opened, Path(sys.argv[1]))
            else:
                measure(opened)
        finally:
            opened.close()
