"""One picture's samples as a file stores them, and the upright colours that a model sees."""

from dataclasses import dataclass

import numpy as np

from patchwash.errors import PatchwashError

MAX_PIXELS = 120_000_000
MAX_MOVING_PIXELS = 40_000_000  # 8K fits. Codecs of video and animations hold many frames at once
TRUNCATED = "the file is truncated"
_BAND = 128  # rows converted at a time, which bounds the temporaries


def check_size(width: int, height: int, limit: int = MAX_PIXELS) -> None:
    if width * height > limit:
        raise PatchwashError(f"{width} x {height} is past the limit of {limit // 10**6} megapixels")


def upright(stored: np.ndarray, orientation: int) -> np.ndarray:
    """A view of `stored` as it is displayed under an EXIF orientation."""
    view = stored.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else stored
    down = -1 if orientation in (3, 4, 7, 8) else 1
    across = -1 if orientation in (2, 3, 6, 7) else 1
    return view[::down, ::across]


def as_stored(shown: np.ndarray, orientation: int) -> np.ndarray:
    """The inverse of `upright`, contiguous for an encoder."""
    return np.ascontiguousarray(upright(shown, {6: 8, 8: 6}.get(orientation, orientation)))


@dataclass
class Frame:
    samples: np.ndarray  #: H x W x S, or H x W: the colour first, then alpha and other extras
    orientation: int = 1
    colours: int = 0  #: 1, 3, or 4 for CMYK; by default 1 or 3, as S allows
    bits: int = 0  #: in use, where fewer than the dtype has
    palette: np.ndarray | None = None  #: N x 4 of RGBA, which the first sample indexes
    key: np.ndarray | None = None  #: the one colour that stands for transparent
    inverted: bool = False  #: 0 is white
    painted: np.ndarray | None = None  #: the upright mask, once `paint` has run

    def __post_init__(self) -> None:
        self.samples = self.samples.reshape(*self.samples.shape[:2], -1)
        self.colours = self.colours or (3 if self.samples.shape[2] >= 3 else 1)
        self._top = int(np.iinfo(self.samples.dtype).max)
        self._white = (1 << self.bits) - 1 if self.bits else self._top
        self._plain = self.palette is None and self.colours < 4 and not self.inverted
        self._plain &= self._white == self._top and self.key is None

    def pixels(self) -> np.ndarray:
        """Upright H x W x 1 or 3 over the whole range of uint8 or uint16. May be `samples`."""
        view = upright(self.samples, self.orientation)[:, :, : self.colours]
        if self._plain and view.flags.c_contiguous and min(view.strides) > 0:
            return view
        corner = self._to_pixels(view[:1, :1])
        pixels = np.empty((*view.shape[:2], corner.shape[2]), corner.dtype)
        for top in range(0, len(view), _BAND):
            _copy(self._to_pixels(view[top : top + _BAND]), pixels[top : top + _BAND])
        return pixels

    def paint(self, pixels: np.ndarray, mask: np.ndarray) -> None:
        """Take over the masked part of edited `pixels()`. Alpha and the rest stay as they are."""
        self.painted = mask
        if np.may_share_memory(pixels, self.samples):
            return
        view = upright(self.samples, self.orientation)[:, :, : self.colours]
        for top in range(0, len(view), _BAND):
            columns = np.flatnonzero(mask[top : top + _BAND].any(0))
            if not len(columns):
                continue
            box = np.s_[top : top + _BAND, columns[0] : columns[-1] + 1]
            if self._plain:
                _copy(pixels[box], view[box])
            else:
                inside = mask[box] > 0
                view[box][inside] = self._to_samples(pixels[box][inside], view[box][inside])

    def _to_pixels(self, samples: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            return self.palette[:, :3].take(samples[:, :, 0], 0, mode="clip")
        values = _rescale(samples, self._white, self._top)
        if self.colours == 4:
            light = (self._top - values).astype(np.uint32)
            return _rescale(light[:, :, :3] * light[:, :, 3:], self._top, 1).astype(values.dtype)
        return self._top - values if self.inverted else values

    def _to_samples(self, colours: np.ndarray, old: np.ndarray) -> np.ndarray:
        if self.palette is not None:
            alpha = self.palette[:, 3].take(old[:, 0], mode="clip")
            for level in np.unique(alpha):
                entries, wanted = np.flatnonzero(self.palette[:, 3] == level), alpha == level
                old[wanted, 0] = entries[nearest(self.palette[entries, :3], colours[wanted])]
            return old
        if self.colours == 4:
            light = colours.max(1, keepdims=True)
            inks = (light - colours) / np.maximum(light, 1) * self._top
            colours = np.hstack([inks.round().astype(light.dtype), self._top - light])
        new = _rescale(self._top - colours if self.inverted else colours, self._top, self._white)
        if self.key is not None:
            new[(new == self.key).all(1), 0] ^= 1
            new[(old == self.key).all(1)] = self.key
        return new


def nearest(palette: np.ndarray, colours: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree

    return KDTree(palette).query(colours)[1]


def rgba_palette(colours: bytes, alpha: bytes = b"") -> np.ndarray:
    rgb = np.frombuffer(colours, np.uint8).reshape(-1, 3)
    return np.column_stack([rgb, np.frombuffer(alpha.ljust(len(rgb), b"\xff"), np.uint8, len(rgb))])


def pack_rows(indices: np.ndarray, bits: int) -> np.ndarray:
    """H x W x 1 samples of up to 8 bits as rows of bytes, the first sample in the high bits."""
    return np.packbits(np.unpackbits(indices, 2)[:, :, 8 - bits :].reshape(len(indices), -1), 1)


def _rescale(values: np.ndarray, old: int, new: int) -> np.ndarray:
    if old == new:
        return values
    return ((values.astype(np.uint32) * new + old // 2) // old).astype(values.dtype)


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    # Strided copies are several times faster by channel, where NumPy's inner loop is a whole row.
    for channel in range(source.shape[2]):
        target[:, :, channel] = source[:, :, channel]
