"""Judge a measured row, and put it in words."""

import math

PEER_SPEED_UP, OVER_BARE, MOST_GROWTH = 2, 1.25, 12
COLUMNS = (
    "Row",
    "Start-up, s",
    "Small, s",
    "Large, s",
    "Growth",
    "Peak, MB",
    "Speed-up over peer",
    "Over bare",
    "Over bare, added work",
    "Verdict",
)


def ratios(result):
    """Those that this row has, of `growth`, `speed_up`, `over_bare` and `added`."""
    (small, *_), large = result["seconds"], result["seconds"][-1]
    (small_bare, *_), bare = result["bare_seconds"], result["bare_seconds"][-1]
    found = {}
    if len(result["seconds"]) > 1:
        found["growth"] = large / small
    if "peer" in result:
        found["speed_up"] = result["peer_seconds"] / large
    if bare:
        found["over_bare"] = large / bare
    if bare > 2 * small_bare:  # without the costs that every size pays alike
        found["added"] = (large - small) / (bare - small_bare)
    return found


def judge(result):
    """The verdict, and the gap: how many times quicker the row must get. Up to 1 is none."""
    if "failure" in result:
        return f"FAILED: {result['failure']}", math.inf
    found, targets = ratios(result), []
    if "speed_up" in found:
        targets.append(PEER_SPEED_UP / found["speed_up"])
    if "over_bare" in found:
        targets.append(found["over_bare"] / OVER_BARE)
    gaps = {"SLOW": min(targets, default=0), "GROWS": found.get("growth", 0) / MOST_GROWTH}
    faults = ", ".join(name for name, gap in gaps.items() if gap > 1)
    passed = "ok" if targets else "grows well" if "growth" in found else "no yardstick"
    return faults or passed, max(gaps.values())


def cells(result):
    if "failure" in result:
        return [result["row"], *[""] * (len(COLUMNS) - 2), judge(result)[0]]
    found = {name: f"{value:.2f}" for name, value in ratios(result).items()}
    times = [f"{each:.3g}" for each in result["seconds"]]
    peer = (
        "peer" in result and f"{'over ' * result['stopped']}{found['speed_up']}, {result['peer']}"
    )
    return [
        result["row"],
        f"{result['start_up']:.2f}",
        *["", *times][-2:],
        found.get("growth", ""),
        " / ".join(f"{each / 1e6:.0f}" for each in result["peak_bytes"]),
        peer or "",
        found.get("over_bare", ""),
        found.get("added", ""),
        judge(result)[0],
    ]
