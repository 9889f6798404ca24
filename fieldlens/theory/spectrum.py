"""Angular power spectra: a single tabulated C_l, and a named set of them."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from fieldlens.errors import InputError
from fieldlens.fields import to_multipole
from fieldlens.theory.tabulated import Immutable, validate_table

SPECTRUM_NAMES = ("TT", "TE", "EE", "BB", "PP")

type MultipoleFunction = Callable[[np.ndarray], np.ndarray]


def to_wavenumber_function(function: MultipoleFunction) -> MultipoleFunction:
    """Convert a function of the multipole l to a function of the flat-sky wavenumber k = l + 1/2."""
    return lambda wavenumber: function(to_multipole(wavenumber))


def compute_dl_factor(name: str, ell: np.ndarray) -> np.ndarray:
    """Return D_l / C_l for the spectrum ``name``: l(l+1) / 2 pi, or [l(l+1)]^2 / 2 pi for PP."""
    return (ell * (ell + 1.0)) ** (2 if name == "PP" else 1) / (2 * np.pi)


class Spectrum(Immutable):
    """A callable raw C_l: linear between the rows of a table, and zero outside the table.

    Rows below l = 2 are dropped, since the monopole and the dipole are not part of the anisotropy.

    Args:
        ell: Increasing, non-negative multipoles that extend beyond l = 2.
        values: C_l at each multipole, in uK^2 for the CMB and dimensionless for the lensing potential.

    Attributes:
        ell, values: The read-only columns of the table.
        ell_min: The first multipole of the table.
        ell_max: The last multipole with nonzero power, so zero padding does not count. For a spectrum that
            is zero throughout, it is the last multipole of the table.

    Raises:
        InputError: If the columns differ in length or are not finite, or ``ell`` is not as described.
    """

    ell: np.ndarray
    values: np.ndarray
    ell_min: float
    ell_max: float

    def __init__(self, ell: ArrayLike, values: ArrayLike) -> None:
        ell, values = validate_table(ell, values, "a spectrum", "uK2", "uK2 sr", "")
        if ell[-1] <= 2:
            raise InputError(f"a spectrum must extend beyond l = 2; got the last multipole {ell[-1]:g}")
        first_row = int(np.searchsorted(ell, 2))
        ell = ell[first_row:]
        values = values[first_row:]
        ell_max = ell[values != 0][-1] if values.any() else ell[-1]
        self._set_attributes(ell=ell, values=values, ell_min=float(ell[0]), ell_max=float(ell_max))

    def __call__(self, ell: ArrayLike) -> np.ndarray:
        """Return C_l at the multipoles ``ell``, in their shape."""
        return np.interp(np.asarray(ell, np.float64), self.ell, self.values, left=0.0, right=0.0)

    def __reduce__(self) -> tuple[type["Spectrum"], tuple[np.ndarray, np.ndarray]]:
        return Spectrum, (self.ell, self.values)

    def __repr__(self) -> str:
        prefix = "" if self.values.any() else "zero, "
        return f"<Spectrum: {prefix}{self.ell_min:g} <= l <= {self.ell_max:g}>"


class _MissingSpectrumError(InputError, KeyError):
    """An ``InputError`` that is also a ``KeyError``, which ``in`` and ``Mapping.get`` rely on."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote the message


class Spectra(Immutable, Mapping[str, Spectrum]):
    """An immutable mapping from names to spectra, as in ``spectra["EE"]``.

    TT, TE, EE and BB are in uK^2, and the lensing potential PP is dimensionless. Any may be absent, and
    indexing with an absent name raises an ``InputError`` that is also a ``KeyError``.

    Args:
        spectra: A ``Spectrum`` for each name.
        lensed: Whether the T, E and B spectra include lensing.
        source: The origin of the spectra, for error messages.
        tabulated: The spectra from which ``extend_spectra`` derived these. By default, these spectra.

    Raises:
        InputError: If a name is unknown, or a value is not a ``Spectrum``.
    """

    lensed: bool
    source: str
    tabulated: "Spectra"
    _by_name: dict[str, Spectrum]

    def __init__(
        self,
        spectra: Mapping[str, Spectrum],
        lensed: bool = False,
        source: str = "arrays",
        tabulated: "Spectra | None" = None,
    ) -> None:
        for name, spectrum in spectra.items():
            if name not in SPECTRUM_NAMES:
                raise InputError(
                    f"a spectrum's name must be one of {', '.join(SPECTRUM_NAMES)}; got {name!r}"
                )
            if not isinstance(spectrum, Spectrum):
                raise InputError(f"{name} must be a Spectrum(ell, values); got a {type(spectrum).__name__}")
        self._set_attributes(
            _by_name={name: spectra[name] for name in SPECTRUM_NAMES if name in spectra},
            lensed=bool(lensed),
            source=source,
            tabulated=tabulated or self,
        )

    def __getitem__(self, name: str) -> Spectrum:
        if name not in self._by_name:
            hint = ". CAMB writes PP to its lenspotentialCls and scalCls files" if name == "PP" else ""
            raise _MissingSpectrumError(
                f"{self.source}: there is no {name} spectrum, only {', '.join(self)}{hint}"
            )
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        ranges = ", ".join(f"{name} to l = {spectrum.ell_max:g}" for name, spectrum in self.items())
        return f"<Spectra from {self.source}, {'lensed' if self.lensed else 'unlensed'}: {ranges}>"
