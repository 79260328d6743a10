"""A classifier with a noise layer: Lecuyer et al., "Certified Robustness to Adversarial Examples
with Differential Privacy" (2019)."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from patchwash.errors import PatchwashError, check_choice
from patchwash.images import pass_size
from patchwash.models.classifier import Classifier, logits_of
from patchwash.models.frozen import frozen
from patchwash.models.isolation import isolated
from patchwash.models.logits import checked_logits
from patchwash.models.random_state import kept_random_state

#: The norm in which each noise hides a change.
NOISES = {"gaussian": 2, "laplace": 1}

_FIRST_ITERATIONS = 30
_MOST_DRAWS = 10_000  # they are all drawn at once


class PixelDP(nn.Module):
    """`model` with noise of deviation `std` on its input, or after its first layer.

    In training mode it gives the logits of one draw, and in eval mode the logarithm of the mean
    prediction of `draws`. `first_layer` is None, "normalise" or "parseval", and needs the
    `shape` of one image.
    """

    gain: Tensor
    direction: Tensor

    def __init__(
        self,
        model: nn.Module,
        std: float = 0.25,
        noise: str = "gaussian",
        *,
        first_layer: str | None = None,
        shape: Sequence[int] | None = None,
        draws: int = 4,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise PatchwashError(f"the model must be an nn.Module, not {type(model).__name__}")
        if not 0 < std < math.inf:
            raise PatchwashError(f"std must be a finite number above 0, not {std}")
        if not (isinstance(draws, int) and 1 <= draws <= _MOST_DRAWS):
            raise PatchwashError(
                f"draws must be a whole number from 1 to {_MOST_DRAWS}, not {draws}"
            )
        check_choice("noise", noise.lower(), NOISES)
        earlier = find_pixel_dp(model)
        self.model: nn.Module = earlier.model if earlier else model
        self.std, self.noise, self.draws = float(std), noise.lower(), draws
        self.first_layer = first_layer and first_layer.lower().replace("ize", "ise")
        self.training = self.model.training
        if self.first_layer is not None:
            check_choice("way to hold the first layer", self.first_layer, ("normalise", "parseval"))
            self._start_estimate(shape)

    def settings(self) -> dict[str, Any]:
        """The arguments that build it again."""
        shape = list(self.direction.shape[1:]) if self.first_layer else None
        names = "std", "noise", "first_layer", "draws"
        return {"shape": shape, **{name: getattr(self, name) for name in names}}

    @property
    def name(self) -> str:
        """With the settings, so that a stopped training run resumes only with the same noise."""
        return f"PixelDP({getattr(self.model, 'name', 'model')}, {self.settings()})"

    def halves(self) -> tuple[nn.Module, nn.Module]:
        """What runs before the noise, and what runs after it."""
        return _split(self.model) if self.first_layer else (nn.Identity(), self.model)

    @property
    def deviation(self) -> float:
        """Of the noise, as it is added in eval mode."""
        return self.std * float(self.gain) if self.first_layer else self.std

    def forward(self, images: Tensor) -> Tensor:
        if self.training:
            return self.sample(images, 1)[0]
        logits = self.sample(images, self.draws)
        return logits.log_softmax(2).logsumexp(0) - math.log(self.draws)

    def sample(self, images: Tensor, draws: int) -> Tensor:
        """Logits, draws x N x classes."""
        before, after = self.halves()
        deviation: Tensor | float = self.std
        if self.first_layer:
            if self.training and self.first_layer == "parseval":
                _project(before)
            # The same as dividing the layer by its gain, adding noise and multiplying back, which
            # keeps the scale that a trained model's next layer expects.
            deviation = self.std * (self._estimate(before) if self.training else self.gain)
        features = torch.cat([before(images)] * draws)
        noise = torch.empty_like(features, device="cpu")  # so a seed means the same everywhere
        if self.noise == "gaussian":
            noise.normal_()
        else:
            noise.exponential_(math.sqrt(2)).sub_(noise.clone().exponential_(math.sqrt(2)))
        noisy = features + deviation * noise.to(features.device)
        # In training, BatchNorm must see the whole batch.
        parts = [noisy] if self.training else noisy.split(pass_size(images))
        logits = [checked_logits(logits_of(after(part)), len(part)) for part in parts]
        return torch.cat(logits).unflatten(0, (draws, len(images)))

    @torch.inference_mode(False)  # or training could not update the buffers
    def _start_estimate(self, shape: Sequence[int] | None) -> None:
        before, after = self.halves()
        if shape is None:
            raise PatchwashError("noise after the first layer needs shape=(C, H, W), of one image")
        like = next(before.parameters())
        with isolated(f"the model fails on images of shape {shape}"), torch.no_grad():
            start = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
            self.register_buffer("direction", (start / start.norm()).to(like))
            self.register_buffer("gain", like.new_ones(()))
            for _ in range(_FIRST_ITERATIONS):
                self._estimate(before)
            _check_same(self.model, nn.Sequential(before, after), start.sigmoid().to(like))

    def _estimate(self, before: nn.Module) -> Tensor:
        """How far the layer stretches the change that it stretches most. It may fall short."""
        order = NOISES[self.noise]

        def change(direction: Tensor) -> Tensor:
            moved, still = before(torch.cat([direction, torch.zeros_like(direction)]))
            return moved - still

        with torch.autocast(self.direction.device.type, enabled=False):
            with torch.inference_mode(False), torch.enable_grad():
                old = self.direction.clone().requires_grad_()
                if order == 2:  # a step of power iteration
                    (new,) = torch.autograd.grad(change(old).norm(), old)
                    new = (new / new.norm()).where(new.norm() > 0, old.detach())
                else:  # the pixel with the heaviest column
                    sizes = {name: each.detach().abs() for name, each in before.named_parameters()}
                    (new,) = torch.autograd.grad(functional_call(before, sizes, old).sum(), old)
                    new = functional.one_hot(new.argmax(), new.numel()).view(new.shape).to(new)
            gain = torch.linalg.vector_norm(change(new), order)
        self.direction.copy_(new)
        self.gain.copy_(gain.detach())
        return gain


def find_pixel_dp(model: nn.Module) -> PixelDP | None:
    """The model itself, or the one in a Classifier that does nothing to its images."""
    if isinstance(model, Classifier) and not (
        model.normalises or model.fixed_size or model.channels
    ):
        return find_pixel_dp(model.net)
    return model if isinstance(model, PixelDP) else None


def _split(model: nn.Module) -> tuple[nn.Module, nn.Module]:
    """Only a chain will do, since a path around the noise would void the certificate."""
    if isinstance(model, nn.Conv2d | nn.Linear):
        return model, nn.Identity()
    if type(model) is Classifier:
        before, after = _split(model.net)
        shell = copy.copy(model)  # its resizing and normalisation come first
        shell._modules = {"net": before}
        return shell, after
    if isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward:
        layers = list(model)
        for at, layer in enumerate(layers):
            if not isinstance(layer, nn.Flatten | nn.Identity):
                before, after = _split(layer)
                return nn.Sequential(*layers[:at], before), nn.Sequential(after, *layers[at + 1 :])
    raise PatchwashError(
        "noise after the first layer needs an nn.Sequential that begins with a Conv2d or a "
        f"Linear, and here {type(model).__name__} comes first: put the noise on the input"
    )


def _check_same(model: nn.Module, halves: nn.Module, image: Tensor) -> None:
    outputs = []
    for each in (model, halves):
        with frozen(each), kept_random_state(image.device):
            outputs.append(logits_of(each(torch.cat([image, image]))))
    whole, split = outputs
    if whole.shape != split.shape or not torch.allclose(whole, split, 0.01, 1e-3, equal_nan=True):
        raise PatchwashError(
            "the model computes something else once it is split after its first layer, as with a "
            "hook on an nn.Sequential: put the noise on the input"
        )


def _project(before: nn.Module) -> None:
    """Onto the nearest Parseval frame (Cisse et al., 2017), with a kernel as a row."""
    layer = next(each for each in before.modules() if isinstance(each, nn.Conv2d | nn.Linear))
    if not isinstance(layer.weight, nn.Parameter):
        raise PatchwashError("the first layer's weights are computed, so they cannot be projected")
    # Through `data`, since a second pass before the backward one changes nothing.
    weight = layer.weight.data
    with torch.autocast(weight.device.type, enabled=False):
        left, _, right = torch.linalg.svd(weight.flatten(1).float(), full_matrices=False)
        weight.copy_((left @ right).view(weight.shape))
