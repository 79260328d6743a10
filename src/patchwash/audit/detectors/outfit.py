"""What the objects wear in one row of the report: a patch, a garment or a control."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from patchwash.audit.suite import Family

Cloth = TypeVar("Cloth")


@dataclass(frozen=True)
class Outfit(Generic[Cloth]):
    name: str
    family: Family
    cloth: Cloth
    made_for: str | None = None  #: the defence that the audit trained it against
    blind: bool = False  #: its training had no gradient to follow


def ready_made(cloths: list[tuple[str, Cloth]]) -> list[Outfit[Cloth]]:
    """From names and cloths. They are numbered, since two files may share a name."""
    return [
        Outfit(f"ready-made {number}: {name}", "transfer", cloth)
        for number, (name, cloth) in enumerate(cloths, 1)
    ]
