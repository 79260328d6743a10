"""The names of methods and fillers, apart from their code so that `--help` stays quick."""

METHODS = ("tvr", "lgs")  # the first is the default
FILLERS = ("pyramid", "generator", "black")
