"""Flags on Fashion-MNIST at L-infinity 0.1, as the quick audit measures them."""

import time

import torch
from common import FASHION_MNIST, header, row

import patchwash as pw
from patchwash.allocator import keep_freed_memory
from patchwash.audit.flags import plan_flags
from patchwash.audit.norm_campaign import NormCampaign
from patchwash.audit.presets import PRESETS
from patchwash.flag.files import KINDS
from patchwash.models.fit import load_data_for

EPS, IMAGES = 0.1, 300


def percent(share):
    return f"{100 * share['value']:.1f}" if share else "-"


def main():
    """A plain small-cnn and the flags learn from the training split, and meet the test split."""
    pw.train.fit(model := pw.train.new_classifier(FASHION_MNIST), FASHION_MNIST, epochs=2)
    training, test = (
        load_data_for(model, FASHION_MNIST, training=True),
        load_data_for(model, FASHION_MNIST),
    )
    device, everything = torch.device("cpu"), test.stack(range(len(test)))
    campaign = NormCampaign(
        test, IMAGES, device, PRESETS["quick"], 0, True, lambda *_: None, "linf", EPS
    )
    pairs = [f"{name}, static / adaptive" for name in ("AUC", "Caught %", "Wrong and unflagged %")]
    header("Flag", "Fit, s", f"False alarms in {len(test)}, %", *pairs)
    for kind in KINDS:
        started = time.process_time()
        flag = pw.train.fit_flag(kind, model, training)
        seconds = time.process_time() - started
        static, adaptive = plan_flags(campaign, model, {kind: flag})().rows
        shares = (f"{percent(static[index])} / {percent(adaptive[index])}" for index in (5, 6))
        with flag.seeded(0):
            alarms = 100 * flag(everything).float().mean()
        row(kind, f"{seconds:.1f}", f"{alarms:.1f}", f"{static[3]} / {adaptive[3]}", *shares)


if __name__ == "__main__":
    keep_freed_memory()  # as the command does
    main()
