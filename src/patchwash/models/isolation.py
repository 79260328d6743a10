"""Run other people's code without its side effects or its tracebacks."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import torch

from patchwash.errors import PatchwashError, lack_of_memory
from patchwash.models.random_state import kept_random_state


@contextmanager
def isolated(failure: str) -> Iterator[None]:
    """Keep the random state and standard output; turn any error into one line after `failure`."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    gpus = (torch.device("cuda", index) for index in range(count))
    try:
        with kept_random_state(*gpus), redirect_stdout(sys.stderr):
            yield
    except PatchwashError:
        raise
    except (Exception, SystemExit) as error:  # a script may parse arguments when imported
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        cause = f"{type(error).__name__}: {' '.join(lines[:3])[:300]}"
        raise PatchwashError(f"{failure}: {lack_of_memory(error) or cause}") from error
