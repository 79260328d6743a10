"""A whole picture, changed a little and then printed and photographed."""

from dataclasses import dataclass

import torch
from torch import Tensor

from patchwash.images import clip
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose, warp
from patchwash.threats.threat import Attacked, Threat


@dataclass(frozen=True)
class Picture(Threat):
    """Parameters are the pictures themselves, within `eps` of the originals in every value."""

    eps: float
    pose: Pose
    camera: Camera | None
    lab_weight: float

    draw_size = Pose.DRAWS + Camera.DRAWS

    def init(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return images.clone()

    def project(self, parameters: Tensor, images: Tensor) -> Tensor:
        return parameters.clamp(images - self.eps, images + self.eps).clamp(0, 1)

    def apply(self, parameters: Tensor, images: Tensor, truth: Tensor, draws: Tensor) -> Attacked:
        seen = self._pose_and_light(parameters, draws)
        if self.camera:
            seen = self.camera.photograph(seen, draws[:, Pose.DRAWS :])
        return Attacked(seen, torch.ones_like(images[:, :1]))

    def penalty(self, parameters: Tensor, images: Tensor, draws: Tensor) -> Tensor | float:
        """The root-mean-square Lab distance between both pictures under the same transformation."""
        if not self.lab_weight:
            return 0.0
        from kornia.color import rgb_to_lab  # takes most of a second to import

        changed, original = (
            rgb_to_lab(self._pose_and_light(each, draws).expand(-1, 3, -1, -1))
            for each in (parameters, images)
        )
        distance = torch.linalg.vector_norm(changed - original, dim=(1, 2, 3))
        return self.lab_weight * distance / images[0, 0].numel() ** 0.5

    def _pose_and_light(self, pictures: Tensor, draws: Tensor) -> Tensor:
        posed = clip(warp(pictures, self.pose, draws[:, : Pose.DRAWS]))
        return self.camera.light(posed, draws[:, Pose.DRAWS :]) if self.camera else posed
