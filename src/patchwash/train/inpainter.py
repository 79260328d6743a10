"""Train the generator filler with the TVR paper's reconstruction and adversarial losses."""

import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchwash.clean.generator import KIND, GeneratorFiller
from patchwash.clean.weights_file import save_weights
from patchwash.errors import check_at_least
from patchwash.models.hardware import has_fast_bfloat16
from patchwash.models.isolation import isolated
from patchwash.train import team
from patchwash.train.ahead import ahead, workers_for
from patchwash.train.checkpoint import Checkpoint
from patchwash.train.holes import random_holes
from patchwash.train.photos import Photos, find_photos, random_crop, to_tensor
from patchwash.train.step import descend, schedule

_PHOTO_SIDE = 256
_CROP = 128
_LEARNING_RATE = 1e-3
_CRITIC_LEARNING_RATE = 2e-4
_WARM_UP_STEPS, _DECAY = 100, 0.5
_PIXEL_WEIGHT = 4.0
_ADVERSARIAL_WEIGHT = 0.01


def train_inpainter(
    data: Sequence[Path],
    output: Path,
    *,
    steps: int,
    batch_size: int,
    features: str | None,
    seed: int,
    device: torch.device | str = "cpu",
    on_step: Callable[[int], None],
) -> None:
    """Train on the photos under `data`. Repeating a stopped call resumes it.

    Reconstruction is measured on pixels and, unless `features` is None, on that timm model's
    feature maps, since the fill is meant for a model's eyes.
    """
    check_at_least(1, steps=steps, batch_size=batch_size)
    device, mine = torch.device(device), team.share(batch_size)
    photos = Photos(find_photos(data), _PHOTO_SIDE)
    recipe = {
        "photos": len(photos),
        "inputs": photos.survey(),
        "steps": steps,
        "batch_size": batch_size,
        "features": features,
        "seed": seed,
    }

    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        filler, critic = _new_filler(), _new_critic()
        feature_loss = _FeatureLoss(features, device) if features else None
    networks = nn.ModuleDict({"filler": filler, "critic": critic})
    networks.to(device).to(memory_format=torch.channels_last)
    filler_optimizer = torch.optim.Adam(filler.parameters(), betas=(0.9, 0.99))
    critic_optimizer = torch.optim.Adam(critic.parameters(), betas=(0.5, 0.99))
    checkpoint = Checkpoint(output, recipe, networks, [filler_optimizer, critic_optimizer])
    fast = torch.autocast(device.type, torch.bfloat16, has_fast_bfloat16(device))

    def draw(step: int) -> tuple[Tensor, Tensor]:
        rng = random.Random(f"inpainter {seed} {step}")
        crops = [
            random_crop(photos.pick(rng), _CROP, rng, 1 / rng.uniform(0.8, 1.5))
            for _ in range(batch_size)
        ]
        holes = random_holes(batch_size, _CROP, torch.Generator().manual_seed(hash((seed, step))))
        return to_tensor(crops[mine]), holes[mine]

    with ahead(draw, steps, workers_for(device)) as batch_of:
        for step in checkpoint.remaining(steps):
            clean, holes = (each.to(device) for each in batch_of(step))
            with fast:
                loss, critic_loss = _losses(filler, critic, feature_loss, clean, holes)
            rate = _LEARNING_RATE * schedule(step, steps, _WARM_UP_STEPS, _DECAY)
            descend(loss, [filler_optimizer], rate, count=len(clean), clip=1, keep_graph=True)
            descend(critic_loss, [critic_optimizer], _CRITIC_LEARNING_RATE, count=len(clean))
            on_step(step + 1)
    checkpoint.finish(lambda: save_weights(filler, output, KIND, recipe))


def _losses(
    filler: nn.Module,
    critic: nn.Module,
    feature_loss: "_FeatureLoss | None",
    clean: Tensor,
    holes: Tensor,
) -> tuple[Tensor, Tensor]:
    """The filler's and the critic's."""
    filled = torch.where(holes, filler(clean, holes), clean)
    # The paper's equation 2 names the masked image as the target; it means the clean one.
    loss = _PIXEL_WEIGHT * functional.mse_loss(filled, clean)
    if feature_loss:
        loss = loss + feature_loss(filled, clean)
    as_fake, as_real = critic(filled - 0.5), critic(clean - 0.5)
    loss = loss + _ADVERSARIAL_WEIGHT * functional.softplus(-as_fake).mean()
    return loss, (functional.softplus(as_fake) + functional.softplus(-as_real)).mean()


def _new_filler() -> GeneratorFiller:
    filler = GeneratorFiller()
    for layer in [*filler.encoder, *filler.decoder]:
        nn.init.kaiming_normal_(layer.get_parameter("weight"), 0.2)
    nn.init.zeros_(filler.to_pixels.weight)  # training starts from the pyramid fill
    return filler


def _new_critic() -> nn.Module:
    layers: list[nn.Module] = []
    for fine, coarse in pairwise((3, 16, 32, 64)):
        layers += [nn.Conv2d(fine, coarse, 4, 2, 1), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Conv2d(64, 1, 3, padding=1))


class _FeatureLoss:
    """Squared distance between a frozen model's feature maps, relative to their spread."""

    def __init__(self, name: str, device: torch.device) -> None:
        with isolated(f"cannot load the timm model {name!r}"):
            self.model = timm.create_model(
                name.removeprefix("timm/"), pretrained=True, features_only=True
            )
        self.model.eval().requires_grad_(False)
        self.model.to(device).to(memory_format=torch.channels_last)
        config = timm.data.resolve_model_data_config(self.model)
        self.mean, self.std = torch.tensor([config["mean"], config["std"]]).to(device)[
            ..., None, None
        ]

    def __call__(self, filled: Tensor, clean: Tensor) -> Tensor:
        pairs = zip(self._maps(filled), self._maps(clean), strict=True)
        return torch.stack([functional.mse_loss(a, b) / b.float().var() for a, b in pairs]).mean()

    def _maps(self, images: Tensor) -> list[Tensor]:
        return self.model((images - self.mean) / self.std)[-3:]
