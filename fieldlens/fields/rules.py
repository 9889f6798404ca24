"""The dispatchers of field arithmetic and ``Field.to``. Register a function on one to add a rule."""

from multipledispatch import Dispatcher

convert = Dispatcher("convert", doc="convert(field, uninitialized instance of the target class)")
add = Dispatcher("add", doc="add(field, other)")
subtract = Dispatcher("subtract", doc="subtract(field, other)")
multiply = Dispatcher("multiply", doc="multiply(field, other)")
divide = Dispatcher("divide", doc="divide(field, other)")
