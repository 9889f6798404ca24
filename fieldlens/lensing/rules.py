"""The dispatchers of lensing operators. Register a rule to override the default for an operator class."""

from multipledispatch import Dispatcher

invertible_approximation = Dispatcher(
    "invertible_approximation",
    doc="invertible_approximation(operator, phi, tolerance=, first_order=): "
    "a forward lensing operator along phi with unit determinant",
)
