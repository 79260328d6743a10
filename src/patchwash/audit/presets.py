"""How hard an audit tries."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    images: int | None  #: scored at most; None for all
    steps: int  #: of the leading per-image attack
    universal_steps: int
    queries: int  #: of the search without gradients
    probes: int  #: images given to each sanity check
    thorough: bool  #: every attack gets every image and all the steps, every patch its own row


PRESETS = {
    "quick": Preset(100, steps=30, universal_steps=120, queries=80, probes=8, thorough=False),
    "standard": Preset(500, steps=100, universal_steps=800, queries=1000, probes=32, thorough=True),
    "paper": Preset(None, steps=300, universal_steps=3000, queries=5000, probes=100, thorough=True),
}
