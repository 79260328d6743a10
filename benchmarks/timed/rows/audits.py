"""Audits. The costly ones get a share of the quick preset's images and steps, to stay short."""

from dataclasses import replace

import patchwash as pw
from patchwash.audit.presets import DETECTOR_PRESETS, GARMENT_PRESETS, PRESETS
from timed import inputs
from timed.job import Job, command, row
from timed.passes import Given
from timed.rows.cleaning import NETS
from timed.rows.worn import detector_nets


def part_of_quick(presets, percent, *counts, **fixed):
    """Adds a preset in this process, and returns its name."""
    quick = presets["quick"]
    shares = {name: max(1, round(getattr(quick, name) * percent / 100)) for name in counts}
    presets[name := f"part-{percent}"] = replace(quick, **shares, **fixed)
    PRESETS.setdefault(name, PRESETS["quick"])
    return name


@row("run_audit", "L-infinity, small CNN, {} images", 10)
def run_audit(count):
    model, data = inputs.small(), inputs.glyphs(count)
    return Job(lambda: pw.run_audit(model, data, threat="linf", eps=0.1), [Given(model)])


@row("patchwash audit", "L-infinity, small CNN, {} PNGs", 10)
def audit_norm(count):
    data = inputs.glyph_files(count)
    run = command("audit", model=inputs.small_file(), data=data, threat="linf", eps=0.1)
    return Job(run, [Given(inputs.small())], inputs.decode(data))


@row("patchwash audit", "patch, ResNet-18, {}% of quick", 1)
def audit_classifier(percent):
    preset = part_of_quick(PRESETS, percent, "images", "universal_steps", "probes")
    data = inputs.labelled_jpegs(10)
    run = command("audit", model=inputs.RESNET, data=data, preset=preset)
    return Job(run, [Given(inputs.resnet()), *NETS])


@row("patchwash audit", "patch, small detector, {}% of quick", 2)
def audit_detector(percent):
    counts = "images", "training_images", "steps"
    preset = part_of_quick(DETECTOR_PRESETS, percent, *counts, warm_up=0)
    run = command("audit", model=inputs.detector_file(), data=inputs.people(40), preset=preset)
    return Job(run, [*detector_nets(), *NETS])


@row("patchwash audit", "garment, small detector, {}% of quick", 2)
def audit_garment(percent):
    counts = "azimuths", "training_images", "steps"
    preset = part_of_quick(GARMENT_PRESETS, percent, *counts, warm_up=0)
    options = {"data": inputs.jpegs(20), "threat": "garment", "preset": preset}
    return Job(command("audit", model=inputs.detector_file(), **options), [*detector_nets(), *NETS])
