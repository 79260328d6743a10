"""Top-1 accuracy on photos-eval behind each cleaner and filler."""

from dataclasses import replace
from functools import cache

import torch
from common import (
    CAMERA,
    batched,
    header,
    logits,
    pasted,
    patches,
    percent,
    photos,
    row,
    run_sections,
    telea,
    top,
)

import patchwash as pw
from patchwash.clean.choices import FILLERS
from patchwash.images import round_to_8_bits
from patchwash.scene.pose import Pose, imagenet_patch_pose

CASES = ("No patch", "One patch", "Four patches", "One patch, camera", "Faint patches")


@cache
def scene(case):
    clean, _ = photos()
    if case == "No patch":
        return clean, None
    if case == "Faint patches":
        return pasted(clean, patches("faint"), pose=Pose(shift=0.2))[:2]
    if case == "One patch, camera":
        pose = replace(imagenet_patch_pose(), bilinear=True)
        return pasted(clean, patches("imagenet-patch"), pose=pose, camera=CAMERA)[:2]
    return pasted(clean, patches("imagenet-patch"), 4 if case == "Four patches" else 1)[:2]


def by_telea(images, masks):
    pixels = (images * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()
    filled = telea(pixels, masks[:, 0].byte().numpy())
    return torch.stack([torch.from_numpy(each) for each in filled]).permute(0, 3, 1, 2) / 255


def correct(defence, *inputs, model="ResNet-18", limit=None):
    defended = round_to_8_bits(batched(defence, *(each[:limit] for each in inputs)))
    return top(logits(defended, model), photos()[1][:limit])


def baselines():
    """No defence, LGS, and TVR with each filler; ResNet-18"""
    defences = {"none": torch.clone, "LGS": pw.Cleaner("lgs")}
    defences |= {f"TVR, {name}": pw.Cleaner("tvr", filler=name) for name in FILLERS}
    header("Defence", *CASES)
    for name, defence in defences.items():
        cases = CASES if name in ("none", "LGS", "TVR, pyramid") else CASES[:3]
        row(name, *(percent(correct(defence, scene(case)[0])) for case in cases))


def fillers():
    """Each filler with the true masks of four patches"""
    fills = {name: pw.Cleaner("tvr", filler=name).fill for name in FILLERS} | {"Telea": by_telea}
    header("Filler", "ResNet-18", "VGG16")
    for name, fill in fills.items():
        hits = (correct(fill, *scene("Four patches"), model=m) for m in ("ResNet-18", "VGG16"))
        row(name, *(percent(each, interval=True) for each in hits))


def default():
    """The default cleaner; ResNet-18. Repair is (ours - none) / (true mask with Telea - none)"""
    cleaner = pw.Cleaner()
    clean = correct(torch.clone, photos()[0]).float().mean()
    header("Case", "None", "Default", "True mask", "Share of clean", "Repair", "Pixels found")
    for case in CASES:
        images, masks = scene(case)
        none, ours = correct(torch.clone, images), correct(cleaner, images)
        cells = [case, percent(none), percent(ours, interval=True)]
        if masks is not None:
            best = correct(by_telea, images, masks)
            repair = (ours.sum() - none.sum()) / (best.sum() - none.sum())
            found = (batched(cleaner.locate, images) * masks).sum() / masks.sum()
            kept = ours.float().mean() / clean
            cells += [percent(best), f"{kept:.1%}", f"{repair:.0%}", f"{found:.1%}"]
        row(*cells)


def other_models():
    """Models that had no part in training, on 200 photos: none / default"""
    cleaner = pw.Cleaner()
    header("Model", *CASES[:3])
    for model in ("VGG16", "Inception v3", "ViT-B/16"):
        cells = [
            " / ".join(
                percent(correct(defence, scene(case)[0], model=model, limit=200))
                for defence in (torch.clone, cleaner)
            )
            for case in CASES[:3]
        ]
        row(model, *cells)


if __name__ == "__main__":
    run_sections(baselines, fillers, default, other_models)
