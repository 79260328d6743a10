"""`patchwash clean`."""

import json
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from patchwash.clean.choices import DEFAULT_METHOD
from patchwash.cli import options
from patchwash.cli.console import print_error, print_note, progress_bar
from patchwash.cli.ray_option import Ray


def clean(
    inputs: Annotated[list[Path], typer.Argument(help="Pictures, videos, or folders of them.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A folder, or a file name for one input file.")
    ],
    method: options.Method = DEFAULT_METHOD,
    filler: options.Filler = None,
    sensitivity: options.Sensitivity = None,
    weights: options.Weights = None,
    block: options.Block = None,
    filler_weights: options.FillerWeights = None,
    masks: Annotated[
        bool, typer.Option("--masks", help="Also write NAME.mask.png, or NAME.mask.mkv for video.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line per file.")] = False,
    overwrite: options.Overwrite = False,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Files at once; by default one per core, up to 8 and to 100 MP in all.",
        ),
    ] = None,
    ray: Ray = None,
    device: options.Device = "auto",
) -> None:
    """Remove patches from pictures and video. Resumes if it was stopped."""
    from patchwash.clean.plan import plan_jobs

    plan = plan_jobs(inputs, output, masks=masks, overwrite=overwrite)
    options.check_writable(plan.folder)
    from patchwash.clean.workers import clean_files

    settings = {
        "method": method,
        "filler": filler,
        "sensitivity": sensitivity,
        "weights": weights,
        "block": block,
        "filler_weights": filler_weights,
    }
    if plan.others:
        print_note(f"not copied, as neither picture nor video: {plan.others} file(s)")
    if plan.in_output:
        print_note(f"left out, as already inside {output}: {plan.in_output} file(s)")
    if plan.reached:
        print_note(f"resuming a stopped run, which had reached {plan.reached} file(s)")
    cleaned = copied = failed = 0
    # Like Ctrl-C, `kill` must unwind the stack, which removes partial files.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with (
            progress_bar("Cleaning", len(plan.jobs)) as update,
            closing(clean_files(plan.jobs, settings, workers, update, ray, device)) as reports,
        ):
            for report in reports:
                if report.error:
                    print_error(f"{report.input}: {report.error}")
                failed += bool(report.error)
                cleaned += bool(report.frames_cleaned)
                copied += not (report.error or report.frames_cleaned)
                if as_json:
                    print(json.dumps(vars(report)), flush=True)
    finally:
        signal.signal(signal.SIGTERM, before)
    if not as_json:
        print(f"{cleaned} cleaned, {copied} copied with nothing found, {failed} failed")
    if failed:
        raise typer.Exit(1)
