"""The generator and the discriminators of the modified Pix2PixHD of Li et al. 2022.

The attribute names of the modules are the keys of stored weights.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

_RESIDUAL_BLOCK_COUNT = 5
_LEAKY_RELU_SLOPE = 0.2


def _build_convolution(
    in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3
) -> nn.Module:
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1)
    nn.init.normal_(layer.weight, std=0.02)
    return layer


def _build_unit(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    """Build a convolution followed by instance normalization and a ReLU."""
    return nn.Sequential(
        _build_convolution(in_channels, out_channels, stride), nn.InstanceNorm2d(out_channels), nn.ReLU()
    )


def _build_residual_branch(channels: int) -> nn.Module:
    return nn.Sequential(
        _build_unit(channels, channels), _build_convolution(channels, channels), nn.InstanceNorm2d(channels)
    )


class Generator(nn.Module):
    """Maps ``input_count`` planes to kappa times ``window``. The first layer has ``width`` channels."""

    def __init__(self, window: Tensor, width: int = 32, input_count: int = 2) -> None:
        super().__init__()
        self.register_buffer("window", window, persistent=False)
        self.encode = nn.ModuleList(
            [
                _build_unit(input_count, width),
                _build_unit(width, 2 * width),
                _build_unit(2 * width, 4 * width),
            ]
        )
        self.down = _build_unit(4 * width, 8 * width, stride=2)
        self.residuals = nn.ModuleList(
            _build_residual_branch(8 * width) for _ in range(_RESIDUAL_BLOCK_COUNT)
        )
        self.up = nn.Sequential(
            nn.ConvTranspose2d(8 * width, 4 * width, 3, stride=2, padding=1, output_padding=1),
            nn.InstanceNorm2d(4 * width),
            nn.ReLU(),
        )
        self.decode = nn.ModuleList(
            [
                _build_unit(8 * width, 2 * width),
                _build_unit(4 * width, width),
                _build_convolution(2 * width, 1),
            ]
        )

    def forward(self, features: Tensor) -> Tensor:
        skip_features = []
        for layer in self.encode:
            features = layer(features)
            skip_features.append(features)
        features = self.down(features)
        for residual_branch in self.residuals:
            features = features + residual_branch(features)
        features = self.up(features)
        for layer in self.decode:
            features = layer(torch.cat([features, skip_features.pop()], dim=1))
        return features * self.window


class Discriminator(nn.Module):
    """A patch discriminator of convergence maps. It returns every layer's output, ending with the logits."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        first_layer = nn.Sequential(_build_convolution(1, width, stride=2), nn.LeakyReLU(_LEAKY_RELU_SLOPE))
        self.layers = nn.ModuleList([first_layer])
        for channels, stride in ((width, 2), (2 * width, 2), (4 * width, 1)):
            layer = nn.Sequential(
                _build_convolution(channels, 2 * channels, stride),
                nn.InstanceNorm2d(2 * channels),
                nn.LeakyReLU(_LEAKY_RELU_SLOPE),
            )
            self.layers.append(layer)
        self.layers.append(_build_convolution(8 * width, 1, kernel_size=4))

    def forward(self, features: Tensor) -> list[Tensor]:
        outputs = []
        for layer in self.layers:
            features = layer(features)
            outputs.append(features)
        return outputs


class MultiscaleDiscriminator(nn.Module):
    """One discriminator for the map, and one for the map at half its resolution."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.full = Discriminator(width)
        self.halved = Discriminator(width)

    def forward(self, maps: Tensor) -> list[list[Tensor]]:
        full_outputs = self.full(maps)
        downsampled = avg_pool2d(maps, 3, stride=2, padding=1, count_include_pad=False)
        return [full_outputs, self.halved(downsampled)]
