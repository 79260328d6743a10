"""PatchCleanser against brute force: all 666 masked images, batched, through the model as loaded.

    PATCHWASH_DATA=... python benchmarks/certify.py [--limit N] [--verify N]

Brute force costs the same on every image, so it is timed on a sample at its best batch size.
"""

import argparse
import time
from itertools import combinations_with_replacement

import torch
from common import MODELS, data
from torch.utils.data import DataLoader

import patchwash as pw
from patchwash.certify.double_masking import MEAN_COLOR
from patchwash.certify.masks import color_for, mask_grid, paint
from patchwash.models.fit import load_data_for

PAIRS = list(combinations_with_replacement(range(36), 2))
SAMPLE = 64


def brute_force(model, image, pairs, batch_size):
    grid, color = mask_grid(*image.shape[1:], 32, 6), color_for(image[None], MEAN_COLOR)
    batches = (pairs[at : at + batch_size] for at in range(0, len(pairs), batch_size))
    return torch.cat([model(paint(image, grid, batch, color)).argmax(1) for batch in batches])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODELS["ResNet-18"])
    parser.add_argument("--photos", default="photos-eval", help="a folder under PATCHWASH_DATA")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--verify", type=int, default=0, help="images to brute-force in full")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter

    def timed(function, *arguments):
        start = clock()
        return function(*arguments), clock() - start

    model = pw.load_classifier(args.model)
    photos = load_data_for(model, data(args.photos), args.limit)
    images, labels = next(iter(DataLoader(photos, len(photos))))

    brute_force(model, images[0], PAIRS[:8], 8)  # warm up
    costs = {n: timed(brute_force, model, images[0], PAIRS[:SAMPLE], n)[1] for n in (4, 8, 32)}
    best = min(costs, key=costs.get)
    brute = costs[best] / SAMPLE * len(PAIRS)
    print(f"{args.model}, {torch.get_num_threads()} threads")
    print(f"brute force      {brute:6.2f} s an image, in batches of {best}")

    result, seconds = timed(pw.certify.patch_cleanser, model, images, labels)
    each = seconds / len(images)
    print(f"{len(images):4} photos      {each:6.2f} s an image, {brute / each:.1f}x (target 6x)")
    if result.certified.any():
        one = result.certified.nonzero()[0]
        _, seconds = timed(pw.certify.patch_cleanser, model, images[one], labels[one])
        print(f"one certified    {seconds:6.2f} s with set-up, {brute / seconds:.1f}x (target 2x)")
    correct, certified = (result.prediction == labels).sum(), result.certified.sum()
    print(f"{correct} correct and {certified} certified of {len(images)}")

    for index in range(min(args.verify, len(images))):
        expected = (brute_force(model, images[index], PAIRS, best) == labels[index]).all()
        if expected != result.certified[index]:
            raise SystemExit(
                f"{photos.names[index]}: brute force says certified is {bool(expected)}"
            )
        print(f"{photos.names[index]}: brute force agrees that certified is {bool(expected)}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
