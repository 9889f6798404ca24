"""Typesets the ASCII names of parameters and quantities, as mathtext for figures and as HTML for reports."""

import re
from collections.abc import Callable, Collection
from html import escape
from typing import NamedTuple

from fieldlens.theory.spectrum import SPECTRUM_NAMES


class MathText(str):
    """A label whose formulas, between dollar signs, are typeset where other text would be drawn literally."""


class _Symbol(NamedTuple):
    latex: str
    html: str


_SYMBOLS = {
    "A_phi": _Symbol(r"A_\phi", "<i>A</i><sub>φ</sub>"),
    "sigma(A_phi)": _Symbol(r"\sigma(A_\phi)", "&sigma;(<i>A</i><sub>φ</sub>)"),
    "A_L": _Symbol(r"A_\mathrm{L}", "<i>A</i><sub>L</sub>"),
    "delta_A_L": _Symbol(r"\Delta A_\mathrm{L}", "Δ<i>A</i><sub>L</sub>"),
    "A_f": _Symbol("A_f", "<i>A<sub>f</sub></i>"),
    "A_fg": _Symbol(r"A_\mathrm{fg}", "<i>A</i><sub>fg</sub>"),
    **{f"A_{name}": _Symbol(f"A^{{{name}}}", f"<i>A<sup>{name}</sup></i>") for name in SPECTRUM_NAMES},
    "A_PP": _Symbol(r"A^{\phi\phi}", "<i>A</i><sup>φφ</sup>"),
    "r": _Symbol("r", "<i>r</i>"),
    "P_cal": _Symbol(r"P_\mathrm{cal}", "<i>P</i><sub>cal</sub>"),
    "psi_pol_deg": _Symbol(r"\psi_\mathrm{pol}\ \mathrm{[deg]}", "ψ<sub>pol</sub> [deg]"),
    "eps_Q": _Symbol(r"\epsilon_Q", "ε<sub><i>Q</i></sub>"),
    "eps_U": _Symbol(r"\epsilon_U", "ε<sub><i>U</i></sub>"),
    "beta": _Symbol(r"\beta", "β"),
    "H0": _Symbol("H_0", "<i>H</i><sub>0</sub>"),
    "ombh2": _Symbol(r"\Omega_\mathrm{b}h^2", "Ω<sub>b</sub><i>h</i>²"),
    "omch2": _Symbol(r"\Omega_\mathrm{c}h^2", "Ω<sub>c</sub><i>h</i>²"),
    "ns": _Symbol(r"n_\mathrm{s}", "<i>n</i><sub>s</sub>"),
    "logA": _Symbol(r"\ln(10^{10}A_\mathrm{s})", "ln(10<sup>10</sup><i>A</i><sub>s</sub>)"),
    "tau": _Symbol(r"\tau", "τ"),
    "mnu": _Symbol(r"\Sigma m_\nu", "Σ<i>m</i><sub>&nu;</sub>"),
    "nnu": _Symbol(r"N_\mathrm{eff}", "<i>N</i><sub>eff</sub>"),
    "phi": _Symbol(r"\phi", "φ"),
    "kappa": _Symbol(r"\kappa", "κ"),
    "PP": _Symbol(r"\phi\phi", "φφ"),
    "l": _Symbol(r"\ell", "&ell;"),
    "L": _Symbol("L", "<i>L</i>"),
    "N0": _Symbol("N^{(0)}", "<i>N</i><sup>(0)</sup>"),
    "N1": _Symbol("N^{(1)}", "<i>N</i><sup>(1)</sup>"),
    "chi-squared": _Symbol(r"\chi^2", "χ²"),
    # Many fonts misplace a combining circumflex, so the report's style sheet draws the accent.
    "R-hat": _Symbol(r"\hat{R}", '<i class="hat">R</i>'),
    "uK": _Symbol(r"\mathrm{\mu K}", "µK"),
    "+-": _Symbol(r"\pm", "±"),
}
# A name and any vector index, unless they are part of an identifier, a hyphenated word or a file name.
_SYMBOL_PATTERN = re.compile(
    rf"(?<![\w./\\-])(?P<name>{'|'.join(map(re.escape, _SYMBOLS))})(?:\[(?P<index>\d+)\])?(?![\w/\\-]|\.\w)"
)


def escape_mathtext(text: object) -> str:
    """Escape dollar signs, so that matplotlib draws the text literally. ``MathText`` is left unchanged."""
    return text if isinstance(text, MathText) else str(text).replace("$", r"\$")


def _format_mathtext_symbol(match: re.Match[str]) -> str:
    subscript = f"_{{{match['index']}}}" if match["index"] else ""
    latex = _SYMBOLS[match["name"]].latex
    # Braces prevent a double subscript.
    return f"${{{latex}}}{subscript}$" if subscript and "_" in latex else f"${latex}{subscript}$"


def _format_html_symbol(match: re.Match[str]) -> str:
    subscript = f"<sub>{match['index']}</sub>" if match["index"] else ""
    return _SYMBOLS[match["name"]].html + subscript


def _replace_symbols(
    text: str, format_symbol: Callable[[re.Match[str]], str], escape_text: Callable[[str], str]
) -> str:
    pieces = []
    position = 0
    for match in _SYMBOL_PATTERN.finditer(text):
        pieces += [escape_text(text[position : match.start()]), format_symbol(match)]
        position = match.end()
    return "".join([*pieces, escape_text(text[position:])])


def typeset_mathtext(text: str) -> MathText:
    """Typeset the known names in a label that fieldlens wrote, such as ``"kappa, posterior mean"``."""
    return MathText(_replace_symbols(text, _format_mathtext_symbol, escape_mathtext))


def format_parameter_label(name: str) -> str:
    """Return the mathtext of a known parameter, such as ``"beta[1]"``, and any other name as literal text."""
    match = None if isinstance(name, MathText) else _SYMBOL_PATTERN.fullmatch(str(name))
    return _format_mathtext_symbol(match) if match else escape_mathtext(name)


def typeset_html(text: str, labels: Collection[str] = ()) -> str:
    """Escape plain text as HTML, and typeset the known names in it.

    Args:
        text: A line of the terminal's output, or a caption.
        labels: The user's names, such as paths. One that starts ``text``, before a colon, is only escaped.
    """
    prefixes = [f"{label}: " for label in labels if text.startswith(f"{label}: ")]
    prefix = max(prefixes, key=len, default="")
    return escape(prefix) + _replace_symbols(text.removeprefix(prefix), _format_html_symbol, escape)
