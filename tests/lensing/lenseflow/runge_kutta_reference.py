"""A reference LenseFlow by Runge-Kutta, in NumPy and float64. It shares no code with the package."""

import numpy as np


def _compute_wavenumbers(pixel_count, pixel_size):
    wavenumbers = 2 * np.pi * np.fft.fftfreq(pixel_count, pixel_size)
    return np.where(2 * np.arange(pixel_count) == pixel_count, 0, wavenumbers)


class RungeKuttaFlow:
    """Integrates df/dt = p_t . grad f on complex maps, each of which packs two real maps."""

    def __init__(self, phi, dy, dx):
        self._i_ky = 1j * _compute_wavenumbers(phi.shape[-2], dy)[:, None]
        self._i_kx = 1j * _compute_wavenumbers(phi.shape[-1], dx)
        phi = phi.astype(np.float64)
        self._phi_x = self._differentiate_x(phi).real
        self._phi_y = self._differentiate_y(phi).real
        self._phi_xx = self._differentiate_x(self._phi_x).real
        self._phi_xy = self._differentiate_y(self._phi_x).real
        self._phi_yy = self._differentiate_y(self._phi_y).real

    def _differentiate_x(self, maps):
        return np.fft.ifft(self._i_kx * np.fft.fft(maps))

    def _differentiate_y(self, maps):
        return np.fft.ifft(self._i_ky * np.fft.fft(maps, axis=-2), axis=-2)

    def _compute_time_derivative(self, t, maps, adjoint):
        xx, xy, yy = 1 + t * self._phi_xx, t * self._phi_xy, 1 + t * self._phi_yy
        det = xx * yy - xy**2
        p_x = (yy * self._phi_x - xy * self._phi_y) / det
        p_y = (xx * self._phi_y - xy * self._phi_x) / det
        if adjoint:
            return self._differentiate_x(p_x * maps) + self._differentiate_y(p_y * maps)
        return p_x * self._differentiate_x(maps) + p_y * self._differentiate_y(maps)

    def _integrate_rk4(self, maps, step_count, adjoint, inverse):
        start, h = (1, -1 / step_count) if adjoint != inverse else (0, 1 / step_count)
        for t in start + h * np.arange(step_count):
            k1 = self._compute_time_derivative(t, maps, adjoint)
            k2 = self._compute_time_derivative(t + h / 2, maps + h / 2 * k1, adjoint)
            k3 = self._compute_time_derivative(t + h / 2, maps + h / 2 * k2, adjoint)
            k4 = self._compute_time_derivative(t + h, maps + h * k3, adjoint)
            maps = maps + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return maps

    def apply(self, maps, tolerance, adjoint=False, inverse=False):
        """Double the step count until two successive Richardson extrapolations meet ``tolerance``."""
        maps = maps.astype(np.complex128)
        coarse = self._integrate_rk4(maps, 4, adjoint, inverse)
        previous = maps
        for step_count in 2 ** np.arange(3, 13):
            fine = self._integrate_rk4(maps, step_count, adjoint, inverse)
            extrapolated = fine + (fine - coarse) / 15
            # The extrapolation is of fifth order, so a doubling gains a factor of 32. This assumes 16.
            if np.linalg.norm(extrapolated - previous) < 16 * tolerance * np.linalg.norm(maps):
                return extrapolated
            coarse = fine
            previous = extrapolated
        raise AssertionError(f"the Runge-Kutta reference did not reach tolerance={tolerance}")
