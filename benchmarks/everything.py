"""Time every public function and command, on a small input and one ten times as large.

A row is ok if, on the large input, it is twice as quick as its fastest peer or takes at most 1.25
times its bare work: the model passes that it asked for, and plain decoding and encoding. It must
also grow at most 12 times, and keep all its processes within 4 GB.

Start-up is what the first small run takes beyond the second, with the loading of models. Imports
are paid once, before the table. It needs Linux and timm's ResNet-18 and MobileNetV3, but no data.
"""

import argparse
import gc
import json
import pkgutil
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="parts of rows' labels, or the section 'limits'")
    add("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    add("--device", default="cpu", help="peers are timed only on a CPU")
    add("--tenth", action="store_true", help="a tenth of each size, but at least 1")
    add("--inputs", type=Path, help="a folder to keep the made-up inputs in, for later runs")
    add("--json", type=Path, help="also save the results here")
    return parser.parse_args()


def import_everything():
    """So that no row pays for it. Returns the CPU seconds of each part of ours."""
    package = import_module("patchwash")
    ours = (each.name for each in pkgutil.walk_packages(package.__path__, "patchwash."))
    parts = {
        "the command line": ["patchwash.cli.main"],
        "torch": ["torch"],
        "cleaning": ["patchwash.clean.workers"],
        "loading models": ["patchwash.models.load", "timm"],
        "all the rest": ours,
    }
    taken = {}
    for part, names in parts.items():
        started = time.process_time()
        for name in names:
            import_module(name)
        taken[part] = time.process_time() - started
    for name in ("attacks_black_box", "attacks_fixed_budget", "attacks_minimum_norm"):
        import_module(name)
    for name in ("torch._dynamo", "matplotlib.backends.backend_agg", "cv2"):
        import_module(name)
    return taken


def main():
    arguments = parse_arguments()
    imports = import_everything()
    from common import header, row
    from timed import verdict
    from timed.job import SETTING
    from timed.measure import measure
    from timed.processes import watched
    from timed.rows import chosen

    rows = chosen(arguments.names)
    if arguments.tenth:
        rows = [replace(each, small=each.small and max(1, each.small // 10)) for each in rows]
    gc.freeze()  # or each fork would copy the imports' pages to look for garbage in them
    idle = watched(lambda peak: peak())
    print("Imports:", ", ".join(f"{part} {taken:.2f} s" for part, taken in imports.items()))
    print(f"They and the peers' hold {idle / 1e6:.0f} MB of each peak.")
    report = {"cpu_time": arguments.cpu_time, "device": arguments.device, "imports": imports}
    report |= {"idle_bytes": idle, "rows": (results := [])}
    header(*verdict.COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        SETTING.inputs = arguments.inputs or Path(folder)
        SETTING.inputs.mkdir(parents=True, exist_ok=True)
        SETTING.device, SETTING.cpu_time = arguments.device, arguments.cpu_time
        for each in rows:
            results.append(measure(each))
            row(*verdict.cells(results[-1]))
            if arguments.json:
                arguments.json.write_text(json.dumps(report, indent=1))
    header("Worst gaps first", "Times too slow", "Verdict")
    for result in sorted(results, key=lambda result: -verdict.judge(result)[1]):
        words, gap = verdict.judge(result)
        if gap > 1:
            row(result["row"], f"{gap:.2f}", words)
    sys.exit(any("failure" in result for result in results))


if __name__ == "__main__":
    main()
