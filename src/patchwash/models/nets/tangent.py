"""Angles to the manifold of images that a decoder can draw."""

import torch
from torch import Tensor, nn

from patchwash.errors import PatchwashError
from patchwash.images import check_images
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
        angles = torch.empty(changes.shape[:-3])
        for row, image in enumerate(images.detach()):
            basis = _tangents(vae, image[None].to(weight_of(vae, image), copy=True))
            change = changes.detach()[..., row, :, :, :].flatten(-3).cpu().double()
            along = change @ basis.T
            radians = (change - along @ basis).norm(dim=-1).atan2(along.norm(dim=-1))
            angles[..., row] = radians.rad2deg().where(change.any(-1), torch.nan)
    return angles.to(images.device)


def _tangents(vae: nn.Module, image: Tensor) -> Tensor:
    """Orthonormal rows that span the decoder's Jacobian."""
    encoded = vae.encode(image)  # type: ignore[operator]
    latent = (encoded if isinstance(encoded, Tensor) else encoded[0]).detach()
    axes = torch.eye(latent.numel()).to(latent).view(-1, *latent.shape[1:])
    _, jacobian = torch.autograd.functional.jvp(vae.decode, latent.expand_as(axes).clone(), axes)
    jacobian = jacobian.flatten(1).cpu().double()
    if jacobian.shape[1] != image.numel():
        raise PatchwashError(
            f"the VAE decodes {jacobian.shape[1]} values, but an image has {image.numel()}"
        )
    if not jacobian.isfinite().all() or not jacobian.any():
        raise PatchwashError("the VAE's decoder has no tangent space: its gradient is zero or NaN")
    _, lengths, rows = torch.linalg.svd(jacobian, full_matrices=False)
    return rows[lengths > _UNUSED * lengths[0]]
