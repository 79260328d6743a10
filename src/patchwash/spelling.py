"""One spelling for the names of commands, options and methods, however they are typed."""

_ALIASES = {
    "cw": "carlini-wagner",
    "eot3d": "eot-3d",
    "l-bfgs": "lbfgs",
    "least-likely-class": "least-likely",
    "logo3d": "logo-3d",
    "patchcleanser": "patch-cleanser",
    "pixeldp": "pixel-dp",
    "tcega": "tc-ega",
    "tshirt": "t-shirt",
}


def usual_spelling(typed: str) -> str:
    name = typed.lower().replace("_", "-")
    return _ALIASES.get(name, name)
