"""Self-contained HTML pages with figures."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure

from jaxsweep.files import StrPath, atomic, write_text


def new_figure(width: float = 6.0, height: float = 3.6) -> Figure:
    """A figure, in inches, that needs no display. Pass users' text with `parse_math=False`."""
    return Figure(figsize=(width, height), dpi=130, layout="constrained")


def save_figure(path: StrPath, figure: Figure) -> None:
    """Write a figure as PNG, atomically."""
    with atomic(path) as file:
        figure.savefig(file, format="png")


def png_uri(png: bytes) -> str:
    """The `src` of an image that needs no file."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def figure_uri(figure: Figure) -> str:
    """The `src` of a figure, as an embedded PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return png_uri(buffer.getvalue())


def write_page(path: StrPath, package: str, template: str, **context: Any) -> None:
    """Render `template` from `package`'s `templates` folder, escaping every value.

    Templates extend `page.html`, which takes a `title` and a block `body`, and may import its macro `table`
    from `parts.html`.
    """
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("jaxsweep")])
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(path, environment.get_template(template).render(**context))
