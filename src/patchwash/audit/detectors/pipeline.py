"""A detector behind one defence, whose answers are remembered."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from patchwash.attacks.detector_patches import LOW_SCORE
from patchwash.attacks.detector_victim import DetectorVictim
from patchwash.attacks.named_defense import NO_DEFENSE, defense_by_name
from patchwash.audit.defenses import check_numbers, defense_modules
from patchwash.audit.report import Json
from patchwash.audit.request import Request
from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.data.digest import digest, seed_from
from patchwash.data.journal import Journal
from patchwash.models.detectors.detection_metrics import select
from patchwash.models.detectors.detector import Detections, Detector
from patchwash.models.hardware import device_of
from patchwash.models.isolation import isolated


@dataclass(frozen=True)
class Pipeline:
    name: str
    victim: DetectorVictim
    key: str  #: a fingerprint of the detector, the defence, the seed and the kind of device
    journal: Journal
    _seen: dict[str, Detections] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return device_of(self.victim.models[0])

    def facing(self, image: Tensor) -> AbstractContextManager[torch.Generator]:
        """A session in which a random defence always treats this image alike."""
        return self.victim.session(seed_from(self.key, image), self.device)

    def detect(self, image: Tensor) -> Detections:
        """The boxes of the audited class in one 3 x H x W image, down to low scores."""

        def compute() -> Json:
            with self.facing(image):
                found = select(self.victim.detections(image[None].to(self.device), LOW_SCORE)[0])
            return {"boxes": found["boxes"].tolist(), "scores": found["scores"].tolist()}

        key = digest(self.key, image.shape, image)
        if key not in self._seen:
            kept = self.journal.value(key, compute)
            self._seen[key] = Detections(
                boxes=torch.tensor(kept["boxes"]).view(-1, 4),
                scores=torch.tensor(kept["scores"]),
                labels=torch.full((len(kept["scores"]),), self.victim.labels[0]),
            )
        return self._seen[key]


def prepare_pipelines(
    detector: Detector, label: int, request: Request, sample: Tensor
) -> list[Pipeline]:
    """No defence, then the given ones. Each is tried on `sample`, a 3 x H x W image."""
    device, defenses = device_of(detector), request.defenses
    shared = digest(detector, label, request.seed, device.type)
    if defenses is None:
        defenses = {DEFAULT_METHOD: DEFAULT_METHOD}
    # Answers on a changed image tell of changed code, where weights do not.
    probe = sample[None].clone()
    corner = probe[..., : probe.shape[2] // 4, : probe.shape[3] // 4]
    corner.uniform_(generator=torch.Generator().manual_seed(0))
    pipelines = []
    for name, module in [(NO_DEFENSE, None), *defense_modules(defenses, defense_by_name, device)]:
        victim = DetectorVictim(detector, label, module)
        failure = "the detector fails" + f" behind defence {name!r}" * (module is not None)
        with isolated(failure), victim.session(0, device):
            defended = victim.defend(probe.to(device))
            if module is None:
                check_numbers("the detector", detector.candidates(defended).score_logits)
            check_numbers(f"defence {name!r}", defended)
            found = victim.detections(probe.to(device), LOW_SCORE)[0]
        key = digest(shared, name, module, defended, *found.values())
        pipelines.append(Pipeline(name, victim, key, request.journal))
    return pipelines
