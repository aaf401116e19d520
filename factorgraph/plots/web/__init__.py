"""The exported page's frame, styles and scripts, and how its content is written into them."""

import base64
import json
import re
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np

#: The scripts share one scope, in this order.
SCRIPTS = ("elements", "tables", "charts", "graph", "overview", "message", "list", "main")


def document(content: Mapping[str, Any]) -> str:
    """Return the page that shows some content, as one HTML text that asks for nothing else."""
    folder = resources.files(__name__)

    def read(name: str) -> str:
        return folder.joinpath(name).read_text("utf-8")

    pieces = {
        "STYLES": read("page.css"),
        "SCRIPTS": "\n".join(read(f"{name}.js") for name in SCRIPTS),
        # No "<" is left in the data, so no name can close the script or open a comment in it.
        "CONTENT": encoded(content).replace("<", "\\u003c"),
    }
    return re.sub(r"/\* ([A-Z]+) \*/", lambda match: pieces[match[1]], read("page.html"))


def encoded(content: Any) -> str:
    """Return JSON in which an array of numbers is the base64 of its doubles, so none is rounded."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False, default=_array)


def _array(array: np.ndarray | np.generic) -> Any:
    if isinstance(array, np.generic):
        return array.item()
    if array.dtype.kind not in "fiu":
        return ["missing" if each is None else str(each) for each in array.ravel()]
    return base64.b64encode(array.astype("<f8").tobytes()).decode()
