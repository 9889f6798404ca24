"""User-defined operators and rules, and ``check_operator``."""

import numpy as np
import pytest
from multipledispatch import Dispatcher
from multipledispatch.conflict import ambiguities

import fieldlens as fl
from fieldlens.expressions import rules as expression_rules
from fieldlens.lensing import rules as lensing_rules
from fieldlens.operators import rules
from tests.operators import dense
from tests.operators.dense import assert_close, assert_matches_matrix, make_small_space


class Shift(fl.Operator):
    def __init__(self, column_count):
        self.column_count = column_count

    def apply(self, field):
        pixels = field.to(fl.Basis.STOKES_MAP)
        return type(pixels)(np.roll(pixels.array, self.column_count, axis=-1), field.grid)

    def apply_adjoint(self, field):
        return Shift(-self.column_count) @ field


class ShiftWithRules(Shift):
    pass


@rules.merge_factors.register(ShiftWithRules, ShiftWithRules)
def merge_shifts(left, right):
    return ShiftWithRules(left.column_count + right.column_count)


@rules.inverse.register(ShiftWithRules)
def invert_shift(shift):
    return ShiftWithRules(-shift.column_count)


class WrongAdjoint(Shift):
    apply_adjoint = Shift.apply


class Nonlinear(Shift):
    def apply(self, field):
        return super().apply(field + 0.01 * field * field)


class WrongInverse(Shift):
    @property
    def inv(self):
        return 1.01 * Shift(-self.column_count)


class BasisDependent(Shift):
    def apply(self, field):
        return type(field)(np.roll(field.array, self.column_count, axis=-1), field.grid)


class MutatesInput(Shift):
    def apply(self, field):
        field.array *= 2
        return field * 1.0


class ReturnsArray(Shift):
    def apply(self, field):
        return field.array


def test_user_operator_supports_products_sums_inverse_and_logdet(rng):
    space = make_small_space()
    c, c_matrix = dense.make_fourier_diagonal(space, rng)
    w, w_matrix = dense.make_pixel_diagonal(space, rng)
    shift_matrix = np.kron(np.eye(10), np.roll(np.eye(6), 1, axis=0))
    operator = Shift(1) @ w @ Shift(1).H + c
    matrix = shift_matrix @ w_matrix @ shift_matrix.T + c_matrix
    assert operator.positive
    assert_matches_matrix(operator.inv, np.linalg.inv(matrix), space, 1e-8)
    assert_matches_matrix(Shift(1).inv, shift_matrix.T, space, 1e-8)
    assert operator.logdet() == pytest.approx(np.linalg.slogdet(matrix)[1])
    assert_close(fl.to_dense(Shift(1) @ c), shift_matrix @ c_matrix)


def test_user_rules_apply_only_to_registered_class():
    assert (ShiftWithRules(1) @ ShiftWithRules(2)).inv.column_count == -3
    assert len((ShiftWithRules(1) @ Shift(2)).factors) == 2


@pytest.mark.parametrize("module", [rules, expression_rules, lensing_rules])
def test_dispatchers_have_no_ambiguous_signatures(module):
    dispatchers = [value for value in vars(module).values() if isinstance(value, Dispatcher)]
    assert dispatchers
    for dispatcher in dispatchers:
        assert not ambiguities(dispatcher.funcs), dispatcher.name


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_check_operator_accepts_correct_operators(dtype, rng):
    space = make_small_space(dtype=dtype)
    w = dense.make_pixel_diagonal(space, rng).operator
    c = dense.make_fourier_diagonal(space, rng).operator
    for operator in (Shift(1), fl.Identity(), fl.Rotation(degrees=np.arange(2.0)), w @ c @ w, w + c, -c):
        assert "inverse" in fl.check_operator(operator, space, invertible=True)
    mask = dense.make_pixel_diagonal(space, rng, "singular").operator
    for singular_operator in (mask, mask @ c @ mask):
        errors = fl.check_operator(singular_operator)
        assert "positive" in errors
        assert "inverse" not in errors


@pytest.mark.parametrize(
    ("operator", "expected_message"),
    [
        (WrongAdjoint(1), ": adjoint"),
        (Nonlinear(1), ": linear"),
        (WrongInverse(1), ": inverse"),
        (BasisDependent(1), "basis independent"),
        (MutatesInput(1), "input unchanged"),
        (Shift(1).replace(self_adjoint=True), "self-adjoint"),
        (Shift(3).replace(self_adjoint=True, positive=True), ": positive"),
        ((2 * Shift(1)).replace(orthogonal=True), ": orthogonal"),
    ],
)
def test_check_operator_names_failed_check(operator, expected_message):
    with pytest.raises(fl.OperatorCheckError, match=expected_message):
        fl.check_operator(operator, make_small_space())


def test_check_operator_with_invertible_true_rejects_singular_operator():
    with pytest.raises(fl.OperatorCheckError, match=": inverse"):
        fl.check_operator(1 - Shift(1), make_small_space(), invertible=True)


def test_apply_returning_bare_array_raises_input_error():
    with pytest.raises(fl.InputError, match=r"ReturnsArray\.apply must return a field"):
        ReturnsArray(1) @ make_small_space().zeros()
