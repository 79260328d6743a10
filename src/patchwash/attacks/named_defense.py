"""The defences that attacks and audits both take by name."""

from torch import nn

from patchwash.clean.choices import METHODS
from patchwash.clean.cleaner import Cleaner
from patchwash.errors import check_choice
from patchwash.models.user_code import load_attribute

NO_DEFENSE = "none"


def defense_by_name(name: str, *also: str) -> nn.Module | None:
    """A cleaner, the user's module or None. `also` names other choices, for the error."""
    if ":" in name:
        return load_attribute(name)
    check_choice("defence", name.lower(), (NO_DEFENSE, *METHODS, *also, "module:attribute"))
    return None if name.lower() == NO_DEFENSE else Cleaner(name.lower())
