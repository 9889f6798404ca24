"""The dispatchers of arithmetic on expressions and of its gradients. Register a function to add a rule."""

from multipledispatch import Dispatcher

add = Dispatcher("add", doc="add(left, right), one of them an expression")
subtract = Dispatcher("subtract", doc="subtract(left, right), one of them an expression")
multiply = Dispatcher("multiply", doc="multiply(left, right), one of them an expression")
power = Dispatcher("power", doc="power(expression, exponent)")
entry = Dispatcher("entry", doc="entry(expression, index)")

summand_gradient = Dispatcher("summand_gradient", doc="summand_gradient(summand, gradient of the sum)")
factor_gradient = Dispatcher(
    "factor_gradient", doc="factor_gradient(factor, gradient of the product, other factor)"
)
