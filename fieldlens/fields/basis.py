"""The bases in which a field can be stored."""

from enum import IntEnum


class Basis(IntEnum):
    """A basis of fields. The members are in conversion order: one transform joins each to the next.

    Attributes:
        STOKES_MAP: Pixels of T, Q and U.
        STOKES_FOURIER: Fourier modes of T, Q and U.
        EB_FOURIER: Fourier modes of T, E and B.
        EB_MAP: Pixels of T, E and B.
    """

    STOKES_MAP = 0
    STOKES_FOURIER = 1
    EB_FOURIER = 2
    EB_MAP = 3

    @property
    def is_fourier(self) -> bool:
        """Whether the entries are Fourier modes."""
        return self is Basis.STOKES_FOURIER or self is Basis.EB_FOURIER
