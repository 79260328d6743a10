"""Hardening on Fashion-MNIST. Times are CPU times, so run it with OMP_NUM_THREADS=1."""

import copy
import statistics
import time
from functools import cache

import torch
from common import FASHION_MNIST, header, percent, row, run_sections
from peers import art_epoch

import patchwash as pw
from patchwash.allocator import keep_freed_memory
from patchwash.models.fit import load_data_for

BATCH_SIZE, BATCHES, ROUNDS = 128, 12, 2
PATCH_SIZE, IMAGES = 5, 300


@cache
def split(limit, training=False):
    model = pw.train.new_classifier(FASHION_MNIST)
    data = load_data_for(model, FASHION_MNIST, limit, check_accuracy=False, training=training)
    return data.stack(range(limit)), torch.tensor(data.labels)


@cache
def plain():
    pw.train.fit(model := pw.train.new_classifier(FASHION_MNIST), FASHION_MNIST, epochs=2)
    return model


def tuned(loss):
    pw.train.fit(model := copy.deepcopy(plain()), FASHION_MNIST, loss, epochs=1)
    return model


def right(model, images, labels):
    with torch.no_grad():
        return percent(model(images).argmax(1) == labels, interval=True)


def speed():
    """Seconds for an epoch of PGD training, scaled up from a few batches"""
    images, labels = split(BATCH_SIZE * BATCHES, training=True)
    net = pw.train.new_classifier(FASHION_MNIST).net

    def ours(steps):
        loss = pw.train.PgdLoss(0.1, steps)

        def in_full(model, images, labels, progress):  # every step from the start, as ART does
            return loss(model, images, labels)

        pw.train.fit(copy.deepcopy(net), (images, labels), in_full, epochs=1, batch_size=BATCH_SIZE)

    def art(steps):
        art_epoch(net, images, labels, BATCH_SIZE, steps)

    def seconds(train, steps):
        started = time.process_time()
        train(steps)
        return (time.process_time() - started) * 60_000 / len(images)

    ours(1), art(1)
    header("Steps", "Ours", "ART", "Speed-up")
    for steps in (5, 10):
        rounds = [(seconds(ours, steps), seconds(art, steps)) for _ in range(ROUNDS)]
        own, peer = map(statistics.median, zip(*rounds, strict=True))
        row(steps, f"{own:.0f}", f"{peer:.0f}", f"{peer / own:.1f}")


def masked():
    """PatchCleanser's accuracy, after two plain epochs and then one on masked images"""
    header("Model", "Undefended", "Defended", "Certified")
    images, labels = split(IMAGES)
    for name, model in (("Plain", plain()), ("Masked", tuned(pw.train.MaskedLoss(PATCH_SIZE)))):
        result = pw.certify.patch_cleanser(model, images, labels, PATCH_SIZE, batch_size=128)
        shares = (percent(each, True) for each in (result.prediction == labels, result.certified))
        row(name, right(model, images, labels), *shares)


def patches():
    """Accuracy under a patch for each image, after two plain epochs and then one on patches"""
    header("Model", "Clean", "LaVAN, at a random place", "Search, which moves the patch")
    images, labels = split(IMAGES)
    for name, model in (("Plain", plain()), ("Patches", tuned(pw.train.PatchLoss(PATCH_SIZE)))):
        results = (
            pw.attacks.lavan(model, images, labels, patch_size=PATCH_SIZE, steps=50),
            pw.attacks.patch_search(model, images, labels, patch_size=PATCH_SIZE, queries=300),
        )
        row(name, right(model, images, labels), *(percent(~each.success, True) for each in results))


if __name__ == "__main__":
    keep_freed_memory()  # as the command does; ART gains from it too
    run_sections(speed, masked, patches)
