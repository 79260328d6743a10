"""Angles to the manifold of images that a decoder can draw."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from patchwash.errors import PatchwashError
from patchwash.images import check_images, pass_size
from patchwash.models.frozen import frozen
from patchwash.models.hardware import weight_of
from patchwash.models.isolation import isolated
from patchwash.models.nets.vae import Vae

_UNUSED = 0.01  # of the largest singular value: training switches off latents it does not need


def manifold_angles(vae: nn.Module, images: Tensor, changes: Tensor) -> Tensor:
    """Degrees between each image's change and the decoder's tangent space at the image's latent.

    `changes` has the shape of `images`, after any leading dimensions, which the result keeps.
    A change of nothing has no angle: NaN. Random changes come close to 90, so compare with them.
    `vae` needs `encode(images)`, giving latents or a tuple that starts with them, and `decode`.
    """
    check_images(images)
    if not isinstance(vae, nn.Module) or not (hasattr(vae, "encode") and hasattr(vae, "decode")):
        raise PatchwashError(
            f"the VAE must be a module with encode and decode methods, not {type(vae).__name__}"
        )
    if not isinstance(changes, Tensor) or changes.shape[-4:] != images.shape:
        found = tuple(changes.shape) if isinstance(changes, Tensor) else type(changes).__name__
        raise PatchwashError(f"changes must end in the shape {tuple(images.shape)}, not {found}")
    if isinstance(vae, Vae) and vae.shape == (3, *images.shape[2:]):  # grey files train in colour
        images = images.expand(-1, *vae.shape)
        changes = changes.expand(*changes.shape[:-3], *vae.shape)
    with frozen(vae), torch.inference_mode(False), isolated("the VAE fails on these images"):
        angles, first = torch.empty(changes.shape[:-3]), 0
        for latents in _latents(vae, images.detach()):
            rows = slice(first, first := first + len(latents))
            basis = _tangents(vae, latents, images[0].numel())
            change = changes.detach()[..., rows, :, :, :].flatten(-3).cpu().double()
            along = torch.einsum("...nv,nlv->...nl", change, basis)
            across = change - torch.einsum("...nl,nlv->...nv", along, basis)
            radians = across.norm(dim=-1).atan2(along.norm(dim=-1))
            angles[..., rows] = radians.rad2deg().where(change.any(-1), torch.nan)
    return angles.to(images.device)


def _latents(vae: nn.Module, images: Tensor) -> Iterator[Tensor]:
    """In groups whose Jacobians fit one pass of the decoder."""
    size = pass_size(images)
    for first in range(0, len(images), size):
        part = images[first : first + size].to(weight_of(vae, images), copy=True)
        encoded = vae.encode(part)  # type: ignore[operator]
        latents = (encoded if isinstance(encoded, Tensor) else encoded[0]).detach()
        yield from latents.split(max(1, size // latents[0].numel()))


def _tangents(vae: nn.Module, latents: Tensor, values: int) -> Tensor:
    """N x latent x values: rows that span the decoder's Jacobian, orthonormal or else zero."""
    count = latents[0].numel()
    axes = torch.eye(count).to(latents).repeat(len(latents), 1).view(-1, *latents.shape[1:])
    _, jacobian = torch.autograd.functional.jvp(
        vae.decode, latents.repeat_interleave(count, 0), axes
    )
    jacobian = jacobian.reshape(len(latents), count, -1).cpu().double()
    if jacobian.shape[2] != values:
        raise PatchwashError(
            f"the VAE decodes {jacobian.shape[2]} values, but an image has {values}"
        )
    gram = jacobian @ jacobian.mT
    if not gram.isfinite().all() or not gram.flatten(1).any(1).all():
        raise PatchwashError("the VAE's decoder has no tangent space: its gradient is zero or NaN")
    # Far quicker than an SVD, and as exact for the directions that are kept.
    squares, directions = torch.linalg.eigh(gram)
    scales = squares.rsqrt().where(squares > _UNUSED**2 * squares[:, -1:], 0)
    return (directions * scales[:, None]).mT @ jacobian
