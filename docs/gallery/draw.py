"""Run the gallery's recipes, and put the pictures that they save into ``docs/images``.

python docs/gallery/draw.py [page ...]
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

GALLERY = Path(__file__).resolve().parent


def draw(page: Path) -> None:
    """Run a page's code in an empty folder, and keep its pictures with a palette of 256 colours."""
    code = "".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
        for picture in Path().glob("*.png"):
            small = Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
            small.save(GALLERY.parent / "images" / picture.name, optimize=True)
    plt.close("all")


if __name__ == "__main__":
    plt.switch_backend("agg")
    for each in sorted(GALLERY.glob("*.md")):
        if not sys.argv[1:] or each.stem in sys.argv[1:]:
            draw(each)
