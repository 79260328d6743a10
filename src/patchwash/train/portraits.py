"""Close-ups of animals: what an attack that draws from an image generator's latent ends with."""

import random

import torch
from PIL import Image
from torch import nn

from patchwash.attacks.victim import Victim
from patchwash.models.hardware import device_of
from patchwash.train.photos import Photos, random_crop, to_tensor

_IMAGENET_CLASSES, _ANIMALS = 1000, 398  # its first classes are the animals
_SIDE = 96
_TRIED, _KEPT = 10, 3


def find_portraits(model: nn.Module, photos: Photos, seed: int) -> dict[int, list[Image.Image]]:
    """For each photo of an animal, the crops in which an ImageNet model sees it best."""
    victim, rng = Victim(model), random.Random(f"portraits {seed}")
    device = device_of(model)

    def animal_odds(pictures: list[Image.Image]) -> torch.Tensor:
        logits = victim.search_logits(to_tensor(pictures).to(device), "bypass")[0].cpu()
        if logits.shape[1] != _IMAGENET_CLASSES:
            return torch.zeros(len(pictures))
        return logits[:, :_ANIMALS].logsumexp(1) - logits[:, _ANIMALS:].logsumexp(1)

    portraits = {}
    with victim.session(seed, device):
        for index in range(len(photos)):
            photo = photos[index]
            if animal_odds([photo.resize((160, 160))]) > 1:
                zooms = [_SIDE / min(photo.size) / rng.uniform(0.4, 1) for _ in range(_TRIED)]
                crops = [random_crop(photo, _SIDE, rng, zoom) for zoom in zooms]
                portraits[index] = [crops[i] for i in animal_odds(crops).topk(_KEPT).indices]
    return portraits
