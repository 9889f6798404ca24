"""Hypothesis strategies shared by the tests."""

from hypothesis import strategies as st

from fieldlens.fields import (
    EBFourier,
    EBMap,
    Fourier,
    Grid,
    Map,
    QUFourier,
    QUMap,
    Space,
    TEBFourier,
    TEBMap,
    TQUFourier,
    TQUMap,
)

# Every combination of odd and even sides. The set is fixed, since each new shape costs an FFTW plan.
SHAPES = [(8, 8), (7, 7), (6, 10), (12, 5), (9, 8), (5, 9)]
PIXELS_ARCMIN = [(3.0, 3.0), (3.0, -3.0), (2.0, 3.5), (4.0, -2.5), (-3.0, 2.0), (-2.0, -2.0)]
CLASSES_BY_SPIN = {
    0: [Map, Fourier],
    2: [QUMap, QUFourier, EBFourier, EBMap],
    (0, 2): [TQUMap, TQUFourier, TEBFourier, TEBMap],
}


def grids():
    """Small float64 grids: odd, even and rectangular, with signed and unequal pixel sides."""
    return st.builds(Grid, st.sampled_from(SHAPES), st.sampled_from(PIXELS_ARCMIN), st.just("float64"))


def spins():
    return st.sampled_from(list(CLASSES_BY_SPIN))


def seeds():
    return st.integers(0, 2**32 - 1)


@st.composite
def fields(draw, count, batch=()):
    """``count`` white-noise fields of one spin on one grid, each in an independently drawn basis."""
    space = Space(draw(grids()), draw(spins()))
    noise = space.white_noise(draw(seeds()), (count, *batch))
    return [noise[index].to(draw(st.sampled_from(CLASSES_BY_SPIN[space.spin]))) for index in range(count)]
