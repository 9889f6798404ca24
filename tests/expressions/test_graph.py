import numpy as np
import pytest

import fieldlens as fl
from fieldlens.expressions import Symbol, format_latex, format_latex_name, substitute
from tests.operators import dense
from tests.operators.dense import make_small_space

SPACE = make_small_space()
a = Symbol("a")
b = Symbol("b")
beta = Symbol("beta", shape=(2,))
f = Symbol("f", SPACE)


def test_substitute_is_simultaneous_and_folds_constants():
    swapped, folded = substitute([a - 2 * b, beta[1] ** 2], {"a": b, "b": a, "beta": np.array([1.0, 3.0])})
    assert fl.evaluate(swapped, a=1.0, b=5.0) == 3
    assert folded == 9


def test_common_subexpression_is_evaluated_once(rng):
    w = dense.make_pixel_diagonal(SPACE, rng).operator
    c = dense.make_fourier_diagonal(SPACE, rng).operator
    with fl.count_operations() as counts:
        fl.evaluate(w @ c @ f + a * (w @ c @ f), a=2.0, f=SPACE.white_noise(rng))
    assert counts["fft"] == 2


def test_gradient_of_deep_graph_does_not_exceed_recursion_limit():
    assert fl.gradient(sum([a] * 3000), a=1.0) == {"a": 3000}


def test_vector_symbol_unpacks_into_its_entries():
    first, second = beta
    assert fl.evaluate(first - second, beta=np.array([5.0, 3.0])) == 2
    with pytest.raises(IndexError, match="has 2 entries"):
        beta[2]


@pytest.mark.parametrize(
    ("invalid_call", "expected_message"),
    [
        (lambda: a + Symbol("a"), "two different symbols"),
        (lambda: beta * f, "whole vector"),
        (lambda: a[0], "only a vector"),
        (lambda: f + Symbol("t", make_small_space(0)), "spins 2 and 0"),
        (lambda: f + make_small_space(shape=(7, 7)).zeros(), "different grids"),
        (lambda: fl.dot(a, f), "two fields"),
        (lambda: bool(a), "no truth value"),
        (lambda: fl.evaluate(a * b, a=1.0), "no value was given for b"),
        (lambda: fl.gradient(a * f, a=1.0, f=SPACE.zeros()), "must be number-valued"),
    ],
)
def test_invalid_expression_raises_input_error(invalid_call, expected_message):
    with pytest.raises(fl.InputError, match=expected_message):
        invalid_call()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (a - (b + 1), r"a - \left(b + 1\right)"),
        (a - (b - 1), r"a - \left(b - 1\right)"),
        (a - (-b), r"a - \left(-b\right)"),
        ((a + b) * beta[1] * f, r"\left(a + b\right)\,{\beta}_{1}\,f"),
        ((a * b) ** 2, r"{\left(a\,b\right)}^{2}"),
        (2e-7 * a, r"2\times 10^{-7}\,a"),
        (a * 2 * 3, r"a \cdot 2 \cdot 3"),
        (fl.dot(f, fl.Rotation(degrees=a).H @ f), r"{f}^{\dagger}\,{R\left(a\right)}^{\dagger}\,f"),
    ],
)
def test_format_latex_adds_only_required_parentheses(expression, expected):
    assert format_latex(expression) == expected


def test_format_latex_name_builds_subscripts_and_strips_markup():
    assert format_latex_name("psi_pol_deg") == r"\psi_{\mathrm{pol},\mathrm{deg}}"
    assert format_latex_name(r"\bad{$}") == r"\mathrm{bad}"
