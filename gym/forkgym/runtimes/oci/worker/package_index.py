"""Writes the index that lets pip and uv use a folder of wheels in place of a package server."""

import html
import re
from pathlib import Path
from urllib.parse import quote


def write_package_index(wheels: Path, index: Path) -> None:
    """Write one page for each project, as PEP 503 lays them out."""
    index.mkdir()
    for wheel in sorted(wheels.glob("*.whl")):
        project = index / re.sub(r"[-_.]+", "-", wheel.name.partition("-")[0]).lower()
        project.mkdir(exist_ok=True)
        with (project / "index.html").open("a") as page:
            link = f"../../{wheels.name}/{quote(wheel.name)}"
            page.write(f'<a href="{link}">{html.escape(wheel.name)}</a>\n')
