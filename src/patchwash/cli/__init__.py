"""The command line: one thin file per command, with heavy imports inside the functions."""
