"""Train the cloth decoder, as a Wasserstein GAN or as a variational autoencoder."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn, optim

from patchwash.clean.weights_file import save_weights
from patchwash.errors import check_at_least, check_choice
from patchwash.models.nets.cloth_decoder import KIND, MOTIF, PALETTE, SIDE, ClothDecoder
from patchwash.train import team
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.muon import optimizers_for
from patchwash.train.step import descend
from patchwash.train.swatches import Swatches

_LATENT = PALETTE + MOTIF
_WIDTHS = (3, 24, 48, 64)


def train_cloth(
    data: Sequence[Path],
    output: Path,
    *,
    method: str,
    steps: int,
    batch_size: int,
    seed: int,
    device: torch.device | str = "cpu",
    on_step: Callable[[int], None],
) -> None:
    """Train on the middles of the photos under `data`. Repeating a stopped call resumes it."""
    check_choice("method", method, _TRAINERS)
    check_at_least(1, steps=steps, batch_size=batch_size)
    swatches = Swatches(data)
    recipe = {
        "method": method,
        "photos": len(swatches),
        "inputs": swatches.fingerprint,
        "steps": steps,
        "batch_size": batch_size,
        "seed": seed,
    }
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        trainer = _TRAINERS[method](torch.device(device))
    checkpoint = Checkpoint(output, recipe, trainer, trainer.optimizers)
    for step in checkpoint.remaining(steps):
        generator = torch.Generator().manual_seed(hash((seed, step)))
        trainer.learn(swatches.draw(batch_size, generator), generator, step / steps)
        on_step(step + 1)
    if isinstance(trainer, _Vae):
        trainer.fit_prior(swatches.draw(_Vae.CODES, torch.Generator().manual_seed(seed)))
    checkpoint.finish(lambda: save_weights(trainer.decoder, output, KIND, recipe))


class _Wgan(nn.Module):
    """Gulrajani et al., "Improved Training of Wasserstein GANs" (2017), one critic step a turn."""

    RATE, PENALTY, AVERAGING = 1e-3, 10.0, 0.02

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.learner = ClothDecoder()
        self.decoder = copy.deepcopy(self.learner)  # the learner's running average
        # Pooling makes it judge the texture, wherever that lies.
        self.critic = nn.Sequential(
            *_shrinking(), nn.AvgPool2d(4), nn.Flatten(),
            nn.Linear(_WIDTHS[-1], 128), nn.LeakyReLU(0.2), nn.Linear(128, 1),
        )  # fmt: skip
        self.device = device
        self.to(device)
        self.optimizers: list[optim.Optimizer] = [
            optim.Adam(net.parameters(), betas=(0.0, 0.99), fused=True)
            for net in (self.critic, self.learner)
        ]

    def learn(self, real: Tensor, generator: torch.Generator, progress: float) -> None:
        rate = self.RATE * min(1, 0.1 + 50 * progress, 3 * (1 - progress))
        real, latents = _with_noise(real, generator, self.device)
        real, fake = _emphasised(real), _emphasised(self.learner(latents))
        as_fake, as_real = self.critic(torch.cat([fake.detach(), real])).chunk(2)
        few = -(-len(real) // 4)  # the penalty's second derivatives cost the most
        shares = torch.rand(few, 1, 1, 1, generator=generator).to(real)
        between = real[:few].lerp(fake[:few].detach(), shares).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        excess = (slope.flatten(1).norm(dim=1) - 1).relu().square().mean()
        critic_loss = (as_fake - as_real).mean() + self.PENALTY * excess
        descend(critic_loss, self.optimizers[:1], 3 * rate, count=len(real))
        descend(-self.critic(fake).mean(), self.optimizers[1:], rate, count=len(real))
        for mean, now in zip(self.decoder.parameters(), self.learner.parameters(), strict=True):
            mean.data.lerp_(now.data, self.AVERAGING)


class _Vae(nn.Module):
    """Kingma and Welling, "Auto-Encoding Variational Bayes" (2014)."""

    RATE, NOISE, CODES = 6e-3, 0.15, 1024

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.decoder = ClothDecoder()
        features = _WIDTHS[-1] * (SIDE // 8) ** 2
        self.encoder = nn.Sequential(*_shrinking(), nn.Flatten(), nn.Linear(features, 2 * _LATENT))
        self.device = device
        self.to(device)
        self.optimizers = optimizers_for(list(self.parameters()))

    def learn(self, real: Tensor, generator: torch.Generator, progress: float) -> None:
        real, noise = _with_noise(real, generator, self.device)
        mean, log_variance = self.encoder(_emphasised(real)).chunk(2, 1)
        latents = mean + noise * (log_variance / 2).exp()
        error = (self.decoder(latents) - real).square().sum() / (2 * self.NOISE**2)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        # The divergence comes in slowly, since latents that it switches off early stay off.
        loss = (error + min(1, 0.1 + 5 * progress) * divergence) / len(real)
        rate = self.RATE * min(1, 0.1 + 50 * progress, 2 * (1 - progress))
        descend(loss, self.optimizers, rate, count=len(real))

    @torch.no_grad()
    def fit_prior(self, real: Tensor) -> None:
        """Make normal draws spread as the codes of real cloth do, or they give dull colours."""
        means, log_variances = self.encoder(_emphasised(real.to(self.device))).chunk(2, 1)
        spread = means.T.cov() + log_variances.exp().mean(0).diag()
        parts = {"inks.0": slice(PALETTE), "expand": slice(PALETTE, None)}
        for name, part in parts.items():
            weight, bias = self.decoder.get_submodule(name).parameters()
            bias.add_(weight @ means[:, part].mean(0))
            weight.copy_(weight @ torch.linalg.cholesky(spread[part, part]))


_TRAINERS: dict[str, type[_Wgan | _Vae]] = {"wgan": _Wgan, "vae": _Vae}


def _shrinking() -> list[nn.Module]:
    layers: list[nn.Module] = []
    for fine, coarse in pairwise(_WIDTHS):
        layers += [nn.Conv2d(fine, coarse, 4, 2, 1), nn.LeakyReLU(0.2)]
    return layers


def _emphasised(pictures: Tensor) -> Tensor:
    """With the print made stronger than the mean colour, which otherwise hides it."""
    mean = pictures.mean((2, 3), keepdim=True)
    return (3 * (pictures - mean) + mean - 0.5).contiguous(memory_format=torch.channels_last)


def _with_noise(
    real: Tensor, generator: torch.Generator, device: torch.device
) -> tuple[Tensor, Tensor]:
    """This process's share of the batch, and a normal latent for each picture."""
    noise, mine = torch.randn(len(real), _LATENT, generator=generator), team.share(len(real))
    return real[mine].to(device), noise[mine].to(device)
