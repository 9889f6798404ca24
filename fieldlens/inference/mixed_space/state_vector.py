"""Several fields and parameters as one vector per batch element."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from fieldlens import fields
from fieldlens.backends import Array
from fieldlens.fields import Field


class StateVector(Mapping[str, Any]):
    """Named blocks, each a field or an array whose leading axes are ``batch_shape``.

    It can be multiplied from the left by a number, or by an array of one number per batch element.
    """

    __array_ufunc__ = None  # an array on the left defers to __rmul__

    def __init__(self, blocks: Mapping[str, Field | Array], batch_shape: tuple[int, ...]) -> None:
        self._blocks = dict(blocks)
        self.batch_shape = batch_shape

    def __getitem__(self, name: str) -> Any:
        return self._blocks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def field_names(self) -> list[str]:
        """The names of the blocks that are fields."""
        return [name for name, block in self.items() if isinstance(block, Field)]

    @property
    def arrays(self) -> list[Array]:
        """The array of each block."""
        return [block.array if isinstance(block, Field) else block for block in self.values()]

    def map(self, function: Callable[[str, Any], Field | Array]) -> "StateVector":
        """Return the vector of ``function(name, block)``."""
        return StateVector({name: function(name, block) for name, block in self.items()}, self.batch_shape)

    def with_blocks(self, blocks: Mapping[str, Field | Array]) -> "StateVector":
        """Return a copy in which ``blocks`` are added or replaced."""
        return StateVector({**self._blocks, **blocks}, self.batch_shape)

    def select_blocks(self, names: Collection[str]) -> "StateVector":
        """Return the blocks called ``names``, in their present order."""
        return StateVector({name: block for name, block in self.items() if name in names}, self.batch_shape)

    def with_arrays(self, arrays: Iterator[Array]) -> "StateVector":
        """Return a vector of the same structure, consuming one of ``arrays`` for each block."""

        def wrap_next_array(_: str, block: Field | Array) -> Field | Array:
            array = next(arrays)
            return block.wrap(array, block.grid) if isinstance(block, Field) else array

        return self.map(wrap_next_array)

    def to(self, target: type) -> "StateVector":
        """Return ``self``. Conjugate gradient calls this method of ``Field`` on any vector."""
        return self

    def _align_to_block(self, values: Array, block: Array) -> Array:
        """Append axes to one value per batch element, so that it broadcasts against ``block``."""
        if np.isscalar(values):
            return values
        core_axes = (None,) * (block.ndim - len(self.batch_shape))
        return values[..., *core_axes]

    def __add__(self, other: "StateVector") -> "StateVector":
        """Blocks that ``other`` lacks are unchanged."""
        return self.map(lambda name, block: block + other[name] if name in other else block)

    def __sub__(self, other: "StateVector") -> "StateVector":
        return self.map(lambda name, block: block - other[name] if name in other else block)

    def __rmul__(self, factor: Array | float) -> "StateVector":
        def scale_block(_: str, block: Field | Array) -> Field | Array:
            return block * (factor if isinstance(block, Field) else self._align_to_block(factor, block))

        return self.map(scale_block)

    def dot(self, other: "StateVector") -> Array:
        """Return the inner product over the blocks of ``self``, of shape ``batch_shape``."""
        products = (
            fields.dot(block, other[name])
            if isinstance(block, Field)
            else np.reshape(block * other[name], (*self.batch_shape, -1)).sum(axis=-1)
            for name, block in self.items()
        )
        return sum(products, 0.0)

    def where(self, condition: Array, otherwise: "StateVector") -> "StateVector":
        """Select ``self`` for the batch elements where ``condition`` is true, and else ``otherwise``."""
        if condition.all():
            return self
        if not condition.any():
            return otherwise

        def select_elements(name: str, block: Field | Array) -> Field | Array:
            if isinstance(block, Field):
                return fields.where(condition, block, otherwise[name])
            return np.where(self._align_to_block(condition, block), block, otherwise[name])

        return self.map(select_elements)
