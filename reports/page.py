"""Lays a report's sections out as HTML that needs no other file and runs no script."""

import base64
from collections.abc import Sequence
from functools import cache
from importlib import metadata

import jinja2

from ctaflow.reports.blocks import Chart, Section
from ctaflow.reports.figures.canvas import render_chart
from ctaflow.reports.palette import STRATEGY_COLOURS
from ctaflow.reports.words import printable


def render_page(title: str, sections: Sequence[Section], command: str) -> str:
    """Returns a whole HTML document, with the `command` that made it in the footer."""
    page = _templates().get_template("page.html.j2")
    return printable(page.render(title=title, sections=sections, command=command, version=_version()))


def render_fragment(title: str, sections: Sequence[Section]) -> str:
    """Returns HTML for a notebook's cell, whose styles affect nothing outside the report."""
    brief = [section for section in sections if not section.page_only]
    return printable(_templates().get_template("report.html.j2").render(title=title, sections=brief))


def _version() -> str:
    try:
        return metadata.version("ctaflow")
    except metadata.PackageNotFoundError:
        return "(not installed)"


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ctaflow.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.globals["colours"] = STRATEGY_COLOURS
    templates.filters["kind"] = lambda block: type(block).__name__
    templates.filters["image"] = _image
    return templates


def _image(chart: Chart) -> str:
    """Returns the chart as a data URL. Inline SVG would let the ids of two figures clash."""
    return "data:image/svg+xml;base64," + base64.b64encode(render_chart(chart, "svg")).decode()
