"""Classification by per-class reconstruction."""

import torch
from torch import Tensor
from torch.nn import functional

from patchwash.errors import check_at_least
from patchwash.images import as_float
from patchwash.models.nets.small_nets import Shape
from patchwash.models.nets.vae import Vaes, usual_noise

_NOISE = 0.7  # as in the paper; with less, a decoder also draws other classes' images
_STARTS = 128
_LENGTHS = 0.0, 0.25, 0.6, 1.0, 1.8  # of a step; with 0, none makes a fit worse
_FITS_AT_ONCE = 1024
_SHARPNESS = 200  # logits per unit of mean squared error: in nats, softmax would saturate


class PerClassVae(Vaes):
    """Analysis by synthesis: Schott et al., "Towards the first adversarially robust neural network
    model on MNIST" (2019).

    A class's logit is in proportion to the best log p(x | z) - |z|^2 / 2 that its decoder reaches.
    The encoders only serve training: an attacker could mislead them.
    """

    starts: Tensor

    def __init__(
        self,
        shape: Shape,
        classes: int,
        latent: int = 8,
        hidden: int = 96,
        noise: float | None = None,
        steps: int = 4,
    ) -> None:
        check_at_least(2, classes=classes)
        check_at_least(0, steps=steps)
        noise = usual_noise(shape, _NOISE) if noise is None else noise
        super().__init__(shape, classes, latent, hidden, noise)
        self.steps = steps
        self.register_buffer("starts", torch.randn(_STARTS, latent))
        self.origin |= {"net": "per-class-vae", "classes": classes, "class_names": None}
        self.origin["settings"]["steps"] = steps

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.flatten(as_float(images))
        with torch.autocast(pixels.device.type, enabled=False):
            with torch.no_grad():
                search = _Search(self, pixels.dtype)
            parts = pixels.split(max(1, _FITS_AT_ONCE // self.copies))
            # At the best latents the bound is flat in them, so holding them still loses none of
            # the gradient (the envelope theorem).
            bounds = torch.cat([self._bound(part, search(part)) for part in parts], 1)
        return bounds.T * (_SHARPNESS * 2 * self.noise**2 / pixels.shape[1])

    def _bound(self, pixels: Tensor, latents: Tensor) -> Tensor:
        return self.log_likelihood(pixels, latents) - latents.square().sum(2) / 2


class _Search:
    """Each class's best latent for each image: the best stored start, then Gauss-Newton steps.

    The decoder's last layer is linear, so |x - b - hW|^2 is h(WW')h' - 2h(W(x - b)') and a
    constant. The search therefore never paints an image. Tensors are classes x N x values.
    """

    def __init__(self, model: PerClassVae, dtype: torch.dtype) -> None:
        self.expand, self.steps, self.prior = model.expand, model.steps, model.noise**2
        self.slopes = model.expand.affine(dtype)[0]
        self.paint, self.background = model.paint.affine(dtype)
        self.gram = self.paint @ self.paint.mT
        self.starts = model.starts.to(dtype)
        self.start_terms = self._terms(self.starts.expand(model.copies, -1, -1))

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Tensor:
        targets = (pixels - self.background) @ self.paint.mT
        hidden, own = self.start_terms
        latents = self.starts[torch.baddbmm(own[:, None], targets, hidden.mT, alpha=-2).argmin(2)]
        lengths = pixels.new_tensor(_LENGTHS)[:, None]
        for _ in range(self.steps):
            tried = latents[:, :, None] + lengths * self._step(latents, targets)[:, :, None]
            hidden, own = self._terms(tried.flatten(1, 2))
            shared = (hidden.unflatten(1, tried.shape[1:3]) * targets[:, :, None]).sum(3)
            best = (own.view_as(shared) - 2 * shared).argmin(2)
            latents = tried.take_along_dim(best[:, :, None, None], 2)[:, :, 0]
        return latents

    def _terms(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden values, and the part of the cost that is the same for any image."""
        hidden = functional.silu(self.expand(latents))
        return hidden, (hidden @ self.gram * hidden).sum(2) + self.prior * latents.square().sum(2)

    def _step(self, latents: Tensor, targets: Tensor) -> Tensor:
        inner = self.expand(latents)
        gate = inner.sigmoid()
        hidden = inner * gate
        derivative = gate + hidden * (1 - gate)  # of SiLU
        downhill = (targets - hidden @ self.gram) * derivative @ self.slopes.mT
        jacobian = self.slopes[:, None] * derivative[:, :, None]
        curvature = (jacobian.flatten(1, 2) @ self.gram).view_as(jacobian) @ jacobian.mT
        curvature.diagonal(0, 2, 3).add_(self.prior)
        step: Tensor = torch.linalg.solve(curvature, (downhill - self.prior * latents)[..., None])
        return step[..., 0]
