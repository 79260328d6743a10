"""Every attack beside Foolbox and ART, on ResNet-18 and on a small adversarially trained net."""

import argparse
import importlib
import time

import torch
from common import FASHION_MNIST, MODELS, header, photos
from peers import COLUMNS, Case, compare

import patchwash as pw
from patchwash.models.fit import load_data_for

FAMILIES = ("fixed_budget", "minimum_norm", "black_box")


def cases(arguments):
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    if arguments.small:
        model = pw.load_classifier(arguments.small)
        data = load_data_for(model, arguments.small_data, 2 * arguments.small_images)
        images = torch.stack([image for image, _ in data])
        right = correct(model, images, torch.tensor(data.labels), arguments.small_images)
        yield Case("Robust CNN", model, *right, {"linf": 0.1, "l2": 1.5}, clock)
    if arguments.photos:
        model = pw.load_classifier(MODELS["ResNet-18"])
        right = correct(model, *photos(2 * arguments.photos), arguments.photos)
        # Budgets so small that some images survive, or every attack would score the same.
        yield Case("ResNet-18", model, *right, {"linf": 0.25 / 255, "l2": 0.2}, clock)


def correct(model, images, labels, count):
    with torch.no_grad():
        right = model(images).argmax(1) == labels
    return images[right][:count].contiguous(), labels[right][:count]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=FAMILIES, action="append")
    parser.add_argument("--attack", action="append", help="only the rows of this function")
    parser.add_argument("--small", help="a Fashion-MNIST model from `patchwash train adversarial`")
    parser.add_argument("--small-data", default=FASHION_MNIST)
    parser.add_argument("--small-images", type=int, default=200)
    parser.add_argument("--photos", type=int, default=16)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    header(*COLUMNS)
    for case in cases(arguments):
        case.warm_up()
        for family in arguments.family or FAMILIES:
            for rows in importlib.import_module(f"attacks_{family}").ROWS:
                if not arguments.attack or rows.__name__ in arguments.attack:
                    torch.manual_seed(0)
                    for contest in rows(case):
                        compare(*contest)
