"""The losses of the GAN (Eqs. 8 to 13 of Li et al. 2022). The functions do not apply the weights."""

import torch
from torch import Tensor

FEATURE_MATCHING_WEIGHT = 10.0
AMPLITUDE_WEIGHT = 20.0
PHASE_WEIGHT = 0.05

type Features = list[list[Tensor]]  # by discriminator, and then by layer


def compute_adversarial_loss(features: Features, label: float) -> Tensor:
    """Sum the mean squared distance of the logits from ``label`` (1 for real) over the discriminators."""
    return sum((layers[-1].float() - label).square().mean() for layers in features)


def compute_feature_matching_loss(generated: Features, real: Features) -> Tensor:
    """Sum the mean absolute difference of the features over the layers of all discriminators."""
    return sum(
        (generated_layer - real_layer.detach()).abs().mean(dtype=torch.float32)
        for generated_layers, real_layers in zip(generated, real, strict=True)
        for generated_layer, real_layer in zip(generated_layers, real_layers, strict=True)
    )


def _compute_power(modes: Tensor) -> Tensor:
    return torch.view_as_real(modes).square().sum(-1)


def compute_fourier_losses(generated: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean squared errors of L |kappa(L)|^2 and of the phase, over an orthonormal FFT.

    L is in cycles across the map. Phases are compared modulo 2 pi, so their error is at most pi.
    """
    generated_modes = torch.fft.fft2(generated.float(), norm="ortho")
    real_modes = torch.fft.fft2(real.float(), norm="ortho")
    ly, lx = (torch.fft.fftfreq(side, 1 / side, device=real.device) for side in real.shape[-2:])
    power_difference = _compute_power(generated_modes) - _compute_power(real_modes)
    amplitude_loss = (torch.hypot(ly[:, None], lx) * power_difference).square().mean()
    phase_loss = torch.angle(generated_modes * real_modes.conj()).square().mean()
    return amplitude_loss, phase_loss
