"""The creation and display of figures, and the colours and ticks that they share."""

import io
from importlib import import_module

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

BLUE = "#1f6fb2"
ORANGE = "#d9601a"
DARK_GREY = "#333333"
LIGHT_GREY = "#d0d0d0"


class _NotebookFigure(Figure):
    """A figure that a notebook displays exactly once.

    As the value of a cell, a plain figure is displayed twice if pyplot manages it, and otherwise possibly not
    at all.
    """

    def _ipython_display_(self) -> None:
        mime_bundle: dict[str, str | bytes] = {"text/plain": repr(self)}
        is_managed = self.canvas.manager is not None
        backend = matplotlib.get_backend().lower() if is_managed else ""
        # Any other backend displays pyplot's figures itself, in a window or a widget.
        if not is_managed or backend == "agg" or "inline" in backend:
            buffer = io.BytesIO()
            self.savefig(buffer, format="png", bbox_inches="tight")
            mime_bundle["image/png"] = buffer.getvalue()
            if is_managed:
                import_module("matplotlib.pyplot").close(self)
        import_module("IPython.display").display(mime_bundle, raw=True)


def create_figure(width: float, height: float) -> Figure:
    """Create a figure, sized in inches, that pyplot does not manage: it needs no display and no closing."""
    return _NotebookFigure(figsize=(width, height), layout="constrained")


def create_pyplot_figure(width: float, height: float) -> Figure:
    """Create a figure, sized in inches, that ``pyplot.show()`` or the end of a notebook cell displays."""
    from matplotlib import pyplot

    return pyplot.figure(figsize=(width, height), layout="constrained", FigureClass=_NotebookFigure)


def set_decimal_log_ticks(axis: Axis) -> None:
    """Label a logarithmic axis at 1, 2 and 5 times each power of ten, without exponents."""
    axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())
