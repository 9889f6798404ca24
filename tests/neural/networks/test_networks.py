import math

import numpy as np
import pytest
import torch

import fieldlens as fl
from fieldlens.neural import NeuralModel, Recipe, Training
from fieldlens.neural.data.augmentation import SYMMETRIES, apply_symmetry, invert_symmetry
from fieldlens.neural.networks.gan import Discriminator, Generator
from fieldlens.neural.networks.resunet import ResUNet
from fieldlens.neural.training import losses
from fieldlens.neural.training.train_step import AdversarialTrainer


def count_parameters(network):
    return sum(parameter.numel() for parameter in network.parameters())


def build_untrained_model(training):
    recipe = Recipe.paper(2, 32)
    return NeuralModel(recipe, training.with_defaults(), [3.0, 3.0, 0.05], None, torch.device("cpu"))


def test_networks_have_published_parameter_counts():
    assert count_parameters(build_untrained_model(Training("resunet", "paper")).network) == 4_873_283
    assert count_parameters(ResUNet(head_count=3)) == 5_287_113
    generator = build_untrained_model(Training("gan", "paper")).network
    assert isinstance(generator, Generator)
    assert count_parameters(generator) == 6_768_961
    assert count_parameters(Discriminator()) == 1_558_017


def test_adversarial_and_feature_matching_losses_match_explicit_sums():
    generated = [
        [torch.tensor([1.0, -1.0]), torch.tensor([0.5, 0.0])],
        [torch.tensor([2.0]), torch.tensor([3.0])],
    ]
    real = [[torch.tensor([0.0, 2.0]), torch.tensor([1.0, 1.0])], [torch.tensor([2.5]), torch.tensor([1.0])]]
    assert losses.compute_adversarial_loss(generated, 1) == pytest.approx((0.25 + 1) / 2 + 4)
    assert losses.compute_adversarial_loss(generated, 0) == pytest.approx(0.25 / 2 + 9)
    assert losses.compute_feature_matching_loss(generated, real) == pytest.approx(
        (1 + 3) / 2 + (0.5 + 1) / 2 + 0.5 + 2
    )


def test_fourier_losses_match_closed_forms():
    y, x = torch.meshgrid(torch.arange(16.0), torch.arange(16.0), indexing="ij")
    wave = torch.cos(2 * math.pi * (3 * x + 4 * y) / 16)
    # A unit wave has two of the 256 modes, each with a power of 64, at L = 5.
    assert losses.compute_fourier_losses(2 * wave, wave)[0] == pytest.approx(
        2 * (5 * 3 * 64) ** 2 / 256, rel=1e-5
    )
    maps = torch.randn(15, 15, generator=torch.Generator().manual_seed(0))
    amplitude, phase = losses.compute_fourier_losses(maps.roll(1, -1), maps)
    assert amplitude == pytest.approx(0, abs=1e-8)
    assert phase == pytest.approx(np.mean((2 * np.pi * np.arange(-7, 8) / 15) ** 2), rel=1e-4)


@pytest.fixture
def gan_batch():
    """A trainer of a small GAN, with its estimate and the target for one random batch."""
    torch.manual_seed(0)
    trainer = AdversarialTrainer(build_untrained_model(Training("gan", width=2)))
    estimate = trainer.model.apply_network(torch.randn(2, 2, 32, 32))
    return trainer, estimate, torch.randn(2, 1, 32, 32)


def test_every_generator_loss_has_nonzero_gradient_in_first_layer(gan_batch):
    trainer, estimate, target = gan_batch
    generator_losses, _ = trainer.compute_losses(estimate, target)
    assert set(generator_losses) == {"adversarial", "matching", "amplitude", "phase"}
    first_weight = next(trainer.model.network.parameters())
    for loss in generator_losses.values():
        assert 1e-4 < torch.autograd.grad(loss, first_weight, retain_graph=True)[0].norm() < math.inf


def test_generator_and_discriminator_each_get_gradient_of_only_their_loss(gan_batch):
    trainer, estimate, target = gan_batch
    generator_weight = next(trainer.model.network.parameters())
    discriminator_weight = next(trainer.discriminator.parameters())
    generator_losses, discriminator_loss = trainer.compute_losses(estimate, target)
    generator_loss = sum(generator_losses.values())
    (generator_gradient,) = torch.autograd.grad(generator_loss, generator_weight, retain_graph=True)
    (discriminator_gradient,) = torch.autograd.grad(
        discriminator_loss, discriminator_weight, retain_graph=True
    )
    trainer.compute_gradients(estimate, target)
    assert torch.allclose(generator_weight.grad, generator_gradient, rtol=1e-3, atol=1e-5)
    assert torch.allclose(discriminator_weight.grad, discriminator_gradient, rtol=1e-3, atol=1e-5)


def test_symmetries_transform_e_as_scalar_and_b_as_pseudoscalar(rng):
    grid = fl.Grid(15, 3.0)  # odd, since a Nyquist mode has no direction
    maps = fl.QUMap(rng.normal(size=(2, 15, 15)), grid)
    maps = fl.QUMap(maps.array - maps.array.mean(axis=(1, 2), keepdims=True), grid)
    planes = torch.tensor(np.concatenate([maps.array, maps["E"].planes, maps["B"].planes]))
    distinct_e_maps = set()
    for symmetry in SYMMETRIES:
        transformed = apply_symmetry(planes, symmetry)
        expected = fl.QUMap(transformed[:2].numpy(), grid).to(fl.EBMap).array
        parity = (-1) ** symmetry.bit_count()
        assert expected == pytest.approx(np.stack([transformed[2], parity * transformed[3]]), abs=1e-4)
        assert torch.equal(invert_symmetry(transformed[2], symmetry), planes[2])
        distinct_e_maps.add(transformed[2].numpy().tobytes())
    assert len(distinct_e_maps) == 8
