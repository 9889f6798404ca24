"""LaTeX formatting of names, constants and expressions."""

import re
from collections.abc import Iterable
from enum import IntEnum
from numbers import Real
from typing import Self

_GREEK_LETTERS = (
    "alpha beta gamma delta epsilon eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
)
_GREEK_COMMANDS = {name: rf"\{name}" for name in _GREEK_LETTERS.split()} | {"eps": r"\epsilon"}


class _Precedence(IntEnum):
    SUM = 0
    PRODUCT = 1
    ATOM = 2


class Latex(str):
    """LaTeX text with an operator precedence, which determines where it needs parentheses."""

    _precedence = _Precedence.ATOM

    @classmethod
    def _from_text(cls, text: str, precedence: _Precedence) -> Self:
        latex = cls(text)
        latex._precedence = precedence
        return latex

    @classmethod
    def from_terms(cls, *terms: str) -> Self:
        """Format a sum."""
        return cls._from_text(" + ".join(terms).replace("+ -", "- "), _Precedence.SUM)

    @classmethod
    def from_factors(cls, *factors: "Latex") -> Self:
        """Format a product. A first factor of -1 becomes a minus sign."""
        first_factor, *other_factors = factors
        if first_factor == "-1":
            negated = cls.from_factors(*other_factors)._parenthesize(_Precedence.PRODUCT)
            return cls._from_text(f"-{negated}", _Precedence.PRODUCT)
        text = first_factor._parenthesize(_Precedence.PRODUCT, allow_sign=True)
        for factor in other_factors:
            factor_text = factor._parenthesize(_Precedence.PRODUCT)
            separator = r" \cdot " if factor_text[0].isdigit() else r"\,"
            text += separator + factor_text
        return cls._from_text(text, _Precedence.PRODUCT)

    def with_superscript(self, superscript: str) -> "Latex":
        """Format a power, or another superscript such as a dagger."""
        base = self._parenthesize(_Precedence.ATOM)
        return self._from_text(f"{{{base}}}^{{{superscript}}}", _Precedence.PRODUCT)

    def _parenthesize(self, min_precedence: _Precedence, allow_sign: bool = False) -> str:
        """Add parentheses if the precedence is below ``min_precedence``, or around a leading minus sign."""
        if self._precedence < min_precedence or (self.startswith("-") and not allow_sign):
            return rf"\left({self}\right)"
        return self


def _format_word(word: str) -> str:
    # All characters except letters and digits are removed, so a name cannot inject markup.
    word = re.sub(r"[^A-Za-z0-9]", "", word)
    return _GREEK_COMMANDS.get(word, word if len(word) == 1 else rf"\mathrm{{{word}}}")


def format_latex_name(name: str, arguments: Iterable[object] = ()) -> Latex:
    """Format a name such as ``A_phi``, with the words after underscores as subscripts, and any arguments."""
    text, *subscripts = (_format_word(word) for word in name.split("_"))
    if subscripts:
        text += f"_{{{','.join(subscripts)}}}"
    argument_text = ", ".join(map(format_latex, arguments))
    if argument_text:
        text += rf"\left({argument_text}\right)"
    return Latex(text)


def format_latex(value: object) -> Latex:
    """Format an expression, an operator or a constant as LaTeX."""
    if isinstance(value, Real):
        return Latex(re.sub(r"e\+?(-?)0*(\d+)", r"\\times 10^{\1\2}", f"{float(value):.4g}"))
    return value.to_latex() if hasattr(value, "to_latex") else Latex(r"\mathrm{const}")
