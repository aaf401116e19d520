"""Chromium, driven over its DevTools pipe with real keys, clicks and window sizes."""

import base64
import json
import os
import select
import shutil
import subprocess
from pathlib import Path

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--disable-extensions"),
    *("--no-default-browser-check", "--mute-audio", "--remote-debugging-pipe"),
    # No window, renderer or copy of a page that the tests would never look at.
    "--no-startup-window",
    "--disable-features=BackForwardCache,RenderDocument,SpareRendererForSitePerProcess,"
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup",
]
LAPTOP, PHONE = (1366, 768), (390, 844)
CODES = {"Enter": 13, "Escape": 27, "Tab": 9, "End": 35, "Home": 36}
PATIENCE_SECONDS = 120


def chromium():
    return shutil.which("chromium")


class Browser:
    """One tab. A script's uncaught error, or a request for anything but the page, raises."""

    def __init__(self, folder):
        self.folder, self._count, self._unread, self._session = Path(folder), 0, b"", {}
        (theirs_in, self._out), (self._in, theirs_out) = os.pipe(), os.pipe()
        root = ["--no-sandbox"] * (os.geteuid() == 0)
        # Chromium reads commands on descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", chromium()]
        self._process = subprocess.Popen(
            [*command, *FLAGS, *root, f"--user-data-dir={self.folder / 'profile'}"],
            stdin=theirs_in,
            stdout=theirs_out,
            stderr=subprocess.DEVNULL,
        )
        os.close(theirs_in)
        os.close(theirs_out)
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network"):
            self.call(f"{domain}.enable")

    def close(self):
        os.close(self._out)  # which ends it
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
        os.close(self._in)

    def call(self, method, **params):
        self._count += 1
        request = {"id": self._count, "method": method, "params": params, **self._session}
        os.write(self._out, json.dumps(request).encode() + b"\0")
        answer = self._until(lambda found: found.get("id") == self._count)
        assert "error" not in answer, answer
        return answer["result"]

    def resize(self, size):
        width, height = size
        self.call(
            "Emulation.setDeviceMetricsOverride",
            **{"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False},
        )

    def open(self, text, size=LAPTOP, address=""):
        path = self.folder / f"page{self._count}.html"
        path.write_text(text, "utf-8")
        self.resize(size)
        self.load("Page.navigate", url=path.as_uri() + address)

    def load(self, method, **params):
        self._loaded = False
        self.call(method, **params)
        if not self._loaded:
            self._until(lambda _: self._loaded)

    def evaluate(self, script):
        found = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in found, found["exceptionDetails"]
        return found["result"].get("value")

    def each(self, query, expression="e.textContent"):
        """Return an expression of each element `e` that a selector finds."""
        every = f"[...document.querySelectorAll({json.dumps(query)})]"
        return self.evaluate(f"{every}.map((e) => {expression})")

    def text(self, query):
        return "".join(self.each(query)[:1])

    def press(self, *keys):
        for key in keys:
            text = "\r" if key == "Enter" else key * (len(key) == 1)
            code = CODES.get(key, 0)
            for kind in ("keyDown", "keyUp"):
                self.call(
                    "Input.dispatchKeyEvent",
                    **{"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code},
                )

    def point(self, query, text="", across=0.5):
        """Move the mouse onto the first element with some text, a share of the way across it."""
        x, y = self.evaluate(f"""{{
            const e = [...document.querySelectorAll({json.dumps(query)})]
                .find((e) => e.textContent.includes({json.dumps(text)}));
            e.scrollIntoView({{block: "center", inline: "nearest"}});
            const box = e.getBoundingClientRect();
            [box.left + {across} * box.width, box.top + box.height / 2]
        }}""")
        self.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=y)
        return x, y

    def click(self, query, text="", across=0.5):
        x, y = self.point(query, text, across)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def picture(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def _until(self, wanted):
        while True:
            while b"\0" not in self._unread:
                assert select.select([self._in], [], [], PATIENCE_SECONDS)[0], "no answer"
                more = os.read(self._in, 1 << 20)
                assert more, "the browser has ended"
                self._unread += more
            text, _, self._unread = self._unread.partition(b"\0")
            found = json.loads(text)
            event, params = found.get("method"), found.get("params")
            assert event != "Runtime.exceptionThrown", params["exceptionDetails"]
            if event == "Network.requestWillBeSent":
                assert params["type"] == "Document" or params["request"]["url"].startswith("data:")
            if event == "Page.loadEventFired":
                self._loaded = True
            if wanted(found):
                return found
