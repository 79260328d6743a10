"""What a cleaner needs from the half that finds patches."""

from torch import Tensor, nn


class Locator(nn.Module):
    """Finds patches in N x C x H x W images: floats in [0, 1], or decoded uint8 or uint16."""

    def forward(self, images: Tensor) -> Tensor:
        """The mask, N x 1 x H x W: bool if it is hard, float in [0, 1] if it is soft."""
        raise NotImplementedError

    def score(self, images: Tensor) -> Tensor:
        """The differentiable evidence for the mask, N x 1 x H x W; above 0 is suspect."""
        raise NotImplementedError
