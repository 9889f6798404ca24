"""The residual U-Net of Guzman & Meyers 2021.

The attribute names of the modules are the keys of stored weights.
"""

from functools import partial

import torch
from torch import Tensor, nn


def _build_batch_norm(channels: int) -> nn.Module:
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.01)


def _build_convolution(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _build_unit(
    in_channels: int, out_channels: int, dropout: float, stride: int = 1, is_linear: bool = False
) -> nn.Module:
    """Build the sequence of dropout, a 5 x 5 convolution, an activation and batch normalization."""
    return nn.Sequential(
        nn.Dropout(dropout),
        _build_convolution(in_channels, out_channels, 5, stride),
        nn.Identity() if is_linear else nn.SELU(),
        _build_batch_norm(out_channels),
    )


def _build_shortcut(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    # Subsample first: with few channels, the gradient of a strided 1 x 1 convolution crashes oneDNN.
    subsampling = nn.AvgPool2d(1, stride) if stride > 1 else nn.Identity()
    return nn.Sequential(
        subsampling, _build_convolution(in_channels, out_channels, 1), _build_batch_norm(out_channels)
    )


def _add_upsampling(layer: nn.Module) -> nn.Module:
    """Double the resolution before ``layer``."""
    return nn.Sequential(nn.Upsample(scale_factor=2), layer)


class _ResidualBlock(nn.Module):
    """Two units in parallel with a shortcut. It returns their sum, and the output of the first unit."""

    def __init__(self, first: nn.Module, second: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.first = first
        self.second = second
        self.shortcut = shortcut

    def forward(self, features: Tensor, skip_features: Tensor | None = None) -> tuple[Tensor, Tensor]:
        first_output = self.first(features)
        second_input = (
            first_output if skip_features is None else torch.cat([first_output, skip_features], dim=1)
        )
        return self.second(second_input) + self.shortcut(features), first_output


class _OutputHead(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.first = _build_unit(width, width, dropout)
        self.shortcut = _build_batch_norm(width)
        self.rest = nn.Sequential(
            _build_unit(width, width, dropout), _build_unit(width, 1, dropout, is_linear=True)
        )

    def forward(self, shared: Tensor, decoded: Tensor) -> Tensor:
        return self.rest(self.first(shared) + self.shortcut(decoded))


class ResUNet(nn.Module):
    """Maps ``input_count`` planes to one plane per head. The defaults give the published kappa network."""

    def __init__(
        self, width: int = 64, input_count: int = 2, dropout: float = 0.3, head_count: int = 1
    ) -> None:
        super().__init__()
        build_unit = partial(_build_unit, dropout=dropout)
        self.enter = _ResidualBlock(
            build_unit(input_count, width, dropout=0),
            build_unit(width, width),
            _build_shortcut(input_count, width),
        )
        self.down = _ResidualBlock(
            build_unit(width, width),
            build_unit(width, 2 * width, stride=2),
            _build_shortcut(width, 2 * width, stride=2),
        )
        self.encode = _ResidualBlock(
            build_unit(2 * width, 2 * width),
            build_unit(2 * width, 2 * width),
            _build_batch_norm(2 * width),
        )
        self.bridge = _ResidualBlock(
            build_unit(2 * width, 4 * width, stride=2),
            _add_upsampling(build_unit(4 * width, 2 * width)),
            _build_batch_norm(2 * width),
        )
        self.decode = _ResidualBlock(
            build_unit(4 * width, 2 * width),
            build_unit(2 * width, 2 * width),
            _build_shortcut(4 * width, 2 * width),
        )
        self.up = _ResidualBlock(
            _add_upsampling(build_unit(2 * width, width)),
            build_unit(2 * width, width),
            _add_upsampling(_build_shortcut(2 * width, width)),
        )
        self.shared = build_unit(width, width)
        self.heads = nn.ModuleList(_OutputHead(width, dropout) for _ in range(head_count))

    def forward(self, planes: Tensor) -> Tensor:
        features, _ = self.enter(planes)
        features, fine_skip = self.down(features)
        coarse_skip, _ = self.encode(features)
        features, _ = self.bridge(coarse_skip)
        features, _ = self.decode(torch.cat([features, coarse_skip], dim=1))
        decoded, _ = self.up(features, fine_skip)
        shared = self.shared(decoded)
        return torch.cat([head(shared, decoded) for head in self.heads], dim=1)
