"""Choose a pattern, and the limits on how it looks, by name."""

from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from patchwash.errors import PatchwashError, check_at_least, check_choice
from patchwash.threats.expandable import RandomCrops, Toroidal
from patchwash.threats.generated import Generated, ToroidalLatent
from patchwash.threats.harmony import Harmony
from patchwash.threats.limited import HsvLimited, Smoothed
from patchwash.threats.natural import ClothLatent
from patchwash.threats.pattern import Layered, Pattern, Size
from patchwash.threats.reworked import Reworked

FORMS = ("pixels", "rca", "tca", "ega", "tc-ega", "wgan", "vae")
Range = tuple[float, float]


@dataclass(frozen=True)
class Look:
    """`patchwash attack thys --help` explains each setting."""

    form: str | Path = "pixels"
    picture: Tensor | None = None
    recolour: float = Reworked.recolour
    bend: float = Reworked.bend
    blur: float = 0.0
    hue: Range | None = None
    saturation: Range | None = None
    value: Range | None = None
    harmony: str | None = None
    harmony_hue: float = 220.0

    def __post_init__(self) -> None:
        if Path(self.form).suffix.lower() != ".safetensors":
            check_choice("form", str(self.form), FORMS)
        check_at_least(0, blur=self.blur)
        if self.harmony and self._ranges:
            raise PatchwashError("choose a harmony, or limits on hue, saturation and value")
        if self.harmony_hue != Look.harmony_hue and not self.harmony:
            raise PatchwashError("a harmony's hue needs a harmony")
        if self.picture is not None:
            if self.form != "pixels" or self._ranges or self.harmony or self.blur:
                raise PatchwashError("a picture of your own is limited by recolour and bend alone")
        elif (self.recolour, self.bend) != (Reworked.recolour, Reworked.bend):
            raise PatchwashError("recolour and bend need a picture to start from")

    def pattern(self, size: Size, generator: Tensor | None = None) -> Pattern:
        """With pieces of `size`. TC-EGA is EGA until it has that stage's trained `generator`."""
        pattern = self._bare(size) if generator is None else ToroidalLatent(generator, size)
        if self.blur:
            pattern = Smoothed(pattern, self.blur)
        if self.harmony:
            return Harmony(pattern, self.harmony, self.harmony_hue)
        return HsvLimited(pattern, **self._ranges) if self._ranges else pattern

    @property
    def _ranges(self) -> dict[str, Range]:
        ranges = {"hue": self.hue, "saturation": self.saturation, "value": self.value}
        return {name: limits for name, limits in ranges.items() if limits}

    def _bare(self, size: Size) -> Pattern:
        if self.picture is not None:
            return Reworked(self.picture, size, self.recolour, self.bend)
        match self.form:
            case "pixels":
                return Layered(size)
            case "rca":
                return RandomCrops(size)
            case "tca":
                return Toroidal(size)
            case "ega" | "tc-ega":
                return Generated(size)
        return ClothLatent(self.form, size)
