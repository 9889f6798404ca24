"""Renders the results of a run as one self-contained HTML page."""

import base64
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

from fieldlens.pipeline.reporting.quality_checks import CheckResult
from fieldlens.plotting.symbols import typeset_html
from fieldlens.version import __version__

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Section(NamedTuple):
    """One figure of a report, with its heading and caption."""

    title: str
    caption: str
    figure: "Figure"

    @property
    def png(self) -> str:
        """The figure as a base64-encoded PNG image."""
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format="png", dpi=100, bbox_inches="tight", pad_inches=0.05)
        return base64.b64encode(buffer.getvalue()).decode()


def render_report(
    title: str,
    sections: Iterable[Section],
    tables: Mapping[str, Mapping[str, Any]],
    check_results: Iterable[CheckResult] = (),
    estimates: Sequence[str] = (),
    source: str = "",
    legend: str = "",
    labels: Collection[str] = (),
) -> str:
    """Render a report. All text is escaped, and symbols are typeset except in the title and the tables.

    Args:
        title: The heading of the page.
        sections: The figures, in order.
        tables: Key-value tables by heading, shown last. The version of fieldlens is added to ``"Run"``.
        check_results: The quality checks, shown first.
        estimates: One line for each estimate, shown after the checks.
        source: The name of the configuration file, shown beside the title.
        legend: A note on the notation, shown after the estimates.
        labels: The user's paths or names that start a check or an estimate. They are not typeset.
    """
    from jinja2 import Environment, StrictUndefined

    template_text = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined)
    environment.filters["typeset"] = partial(typeset_html, labels=labels)
    template = environment.from_string(template_text)
    run_table = {**tables.get("Run", {}), "fieldlens": __version__}
    return template.render(
        title=title,
        source=source,
        check_results=check_results,
        estimates=estimates,
        legend=legend,
        sections=sections,
        tables={**tables, "Run": run_table},
    )
