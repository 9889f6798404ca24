"""The roles of configuration keys, which the schema attaches to its fields as ``Annotated`` metadata."""

from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import BaseModel


class KeyRole(Enum):
    """A group of keys that the loader treats alike.

    Attributes:
        FILE: A string value is the path of a file.
        BEAM: Describes the beam. A table that sets ``beam`` inherits none of these keys.
        NOISE: Describes the noise. These keys are never inherited.
        NOISE_MODEL: Selects a noise model. A channel's table must set exactly one of these keys.
        MASK: Describes the mask. A tracer inherits only these keys and the ``GLOBAL`` ones.
        GLOBAL: Applies to every channel, so it is allowed only in ``[data]``.
        CHANNEL_OPTION: An optional argument of ``Survey`` that takes the key's value unchanged.
    """

    FILE = auto()
    BEAM = auto()
    NOISE = auto()
    NOISE_MODEL = auto()
    MASK = auto()
    GLOBAL = auto()
    CHANNEL_OPTION = auto()


def select_keys(table_class: type["BaseModel"], role: KeyRole) -> set[str]:
    """Return the keys of a table that have ``role``."""
    return {key for key, field in table_class.model_fields.items() if role in field.metadata}
