import os
from pathlib import Path
from typing import NamedTuple

import pytest

from patchwash.cli.main import main


@pytest.fixture(scope="session")
def shared_data():
    folder = os.environ.get("PATCHWASH_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs the evaluation data: set PATCHWASH_DATA to its folder")
    return Path(folder)


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capfd):
    """Run the command line in this process. A traceback fails the test."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return Result(stop.value.code, *capfd.readouterr())

    return run
