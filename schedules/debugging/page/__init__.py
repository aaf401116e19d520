"""A run as one HTML page that needs no network.

This package gathers what the page shows, and `factorgraph.plots.web` has the page itself.
"""

import html
from pathlib import Path

from factorgraph.files import naming, replacing


class Page:
    """An HTML document, as `text`. In a notebook it shows inline."""

    def __init__(self, text: str) -> None:
        self.text = text

    def save(self, path: str | Path) -> None:
        """Write the page to a file."""
        with naming(path) as file, replacing(file) as draft:
            draft.write_text(self.text, "utf-8")

    def _repr_html_(self) -> str:
        return (
            f'<iframe sandbox="allow-scripts" title="Message passing" '
            f'srcdoc="{html.escape(self.text)}" style="width:100%;height:720px;border:0"></iframe>'
        )

    def __repr__(self) -> str:
        return f"Page of {len(self.text):,} characters; save it with .save(path)"
