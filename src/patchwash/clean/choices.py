"""The names of methods and fillers, apart from their code so that `--help` stays quick."""

# TVR masks most clean photos too, so it gets the quick filler.
DEFAULT_FILLERS = {"learned": "generator", "tvr": "pyramid", "lgs": "black"}
DEFAULT_METHOD = "learned"
METHODS = tuple(DEFAULT_FILLERS)
FILLERS = tuple(DEFAULT_FILLERS.values())
