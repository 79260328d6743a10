"""A whole picture, changed a little and then printed and photographed."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from patchwash.images import clip
from patchwash.scene.camera import Camera
from patchwash.scene.pose import Pose, warp
from patchwash.threats.ball import Ball
from patchwash.threats.threat import Attacked


@dataclass(frozen=True)
class Picture(Ball):
    """The pictures are posed, lit and photographed before the model sees them."""

    _: KW_ONLY
    pose: Pose
    camera: Camera | None
    lab_weight: float

    draw_size = Pose.DRAWS + Camera.DRAWS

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
