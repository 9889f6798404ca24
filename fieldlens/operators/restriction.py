"""Operators that map to another space: selection of a component, and resampling to another grid."""

import numpy as np

from fieldlens.errors import InputError
from fieldlens.expressions import Expression, Latex
from fieldlens.expressions import rules as expression_rules
from fieldlens.fields import Basis, Field, Grid, Space, Spin
from fieldlens.fields.field import get_field_class
from fieldlens.fields.resampling import copy_modes, find_common_orders, resample_field, resample_grid
from fieldlens.operators import rules
from fieldlens.operators.base import Operator
from fieldlens.operators.diagonal import Diagonal
from fieldlens.operators.diagonal_entries import DiagonalEntries, DiagonalLayout

_COMPONENTS_BY_SPIN: dict[Spin, tuple[str, ...]] = {
    0: (),
    2: ("Q", "U", "E", "B"),
    (0, 2): ("T", "P", "Q", "U", "E", "B"),
}
# The position of each component along the component axis. Polarization is always last.
_PLANE_SLICES = {
    "T": slice(0, 1),
    "P": slice(-2, None),
    "Q": slice(-2, -1),
    "E": slice(-2, -1),
    "U": slice(-1, None),
    "B": slice(-1, None),
}


class Component(Operator):
    """Selects a component of a field. ``f["T"]`` applies this operator if ``f`` is an expression.

    The result has spin 2 for ``"P"`` and spin 0 otherwise. The adjoint embeds a component in a field whose
    other components are zero.

    Args:
        space: The input space, of spin 2 or ``(0, 2)``.
        name: ``"Q"``, ``"U"``, ``"E"`` or ``"B"``. For spin ``(0, 2)`` also ``"T"``, or ``"P"`` for the
            polarization.

    Raises:
        InputError: If fields of ``space`` have no component ``name``.
    """

    def __init__(self, space: Space, name: str) -> None:
        if name not in _COMPONENTS_BY_SPIN[space.spin]:
            raise InputError(f"a field of spin {space.spin} has no component {name!r}")
        self.grid = space.grid
        self.spin = space.spin
        self.name = name
        self.result_space = Space(space.grid, 2 if name == "P" else 0)

    def apply(self, field: Field) -> Field:
        return field[self.name]

    def apply_adjoint(self, field: Field) -> Field:
        basis = field.basis
        if self.name in ("E", "B"):
            basis = Basis.EB_FOURIER if basis.is_fourier else Basis.EB_MAP
        space = self.resolve_input_space()
        result_class = get_field_class(space.spin, basis)
        shape = field.batch_shape + result_class.get_core_shape(space.grid)
        array = space.grid.device.xp.zeros(shape, field.array.dtype)
        array[..., _PLANE_SLICES[self.name], :, :] = field.planes
        return result_class.wrap(array, space.grid)

    def format_default_latex(self) -> Latex:
        return Latex(rf"\Pi_{self.name}")


class Resample(Operator):
    """Resamples a field to another number of pixels on the same patch, by Fourier truncation or padding.

    The modes that both grids resolve keep their amplitudes in pixel space. All other modes are set to zero.

    Args:
        space: The input space.
        grid: The output grid, which must cover the same patch as ``space.grid``.

    Raises:
        InputError: If the two grids cover different patches.
    """

    def __init__(self, space: Space, grid: Grid) -> None:
        if grid != resample_grid(space.grid, grid.shape):
            raise InputError(f"cannot resample {space.grid} to {grid}: the grids must cover the same patch")
        self.grid = space.grid
        self.spin = space.spin
        self.result_space = Space(grid, space.spin)

    def apply(self, field: Field) -> Field:
        return resample_field(field, self.resolve_output_space().grid)

    def apply_adjoint(self, field: Field) -> Field:
        return resample_field(field, self.resolve_input_space().grid, 1.0)

    def format_default_latex(self) -> Latex:
        return Latex(r"\Pi")


@expression_rules.entry.register(Expression, str)
def _select_component(field: Expression, name: str) -> Expression:
    if field.space is None:
        raise InputError(f"only a field has the component {name!r}; got {field!r}")
    if (field.space.spin, name) in ((0, "T"), (2, "P")):
        return field
    return Component(field.space, name) @ field


@rules.product_diagonal_approximation.register(Diagonal, Component)
def _embed_component_gain(gain: Diagonal, component: Component) -> Diagonal:
    space = component.resolve_input_space()
    gains = gain.entries.array
    planes = space.grid.device.xp.zeros((*gains.shape[:-3], space.component_count, *gains.shape[-2:]))
    if component.name in ("Q", "U"):  # averaged over angle, each has half the power of E and half of B
        planes[..., _PLANE_SLICES["P"], :, :] = gains * 0.5**0.5
    else:
        planes[..., _PLANE_SLICES[component.name], :, :] = gains
    layout = DiagonalLayout(space.grid, Basis.EB_FOURIER, space.spin)
    return Diagonal.from_entries(DiagonalEntries(planes, layout))


@rules.product_diagonal_approximation.register(Diagonal, Resample)
def _resample_gain(gain: Diagonal, resample: Resample) -> Diagonal:
    input_grid = resample.resolve_input_space().grid
    output_grid = resample.resolve_output_space().grid
    gains = gain.entries.array * np.sqrt(output_grid.size / input_grid.size)
    planes = input_grid.device.xp.zeros((*gains.shape[:-2], *input_grid.fourier_shape))
    copy_modes(gains, planes, find_common_orders(input_grid.shape, output_grid.shape))
    return Diagonal.from_entries(DiagonalEntries(planes, gain.layout._replace(grid=input_grid)))
