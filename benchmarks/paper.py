"""The TVR paper's experiments, on photos-eval. TVR fills with the generator, as it does there."""

import torch
from common import (
    batched,
    classifier,
    header,
    logits,
    pasted,
    patches,
    percent,
    photos,
    row,
    run_sections,
    top,
)

import patchwash as pw
from patchwash.attacks.trained_patch import universal_pose
from patchwash.data.patch_file import StoredPatch
from patchwash.models.hardware import has_fast_bfloat16

MODELS = ("ResNet-18", "VGG16", "Inception v3")
TVR = pw.Cleaner("tvr", filler="generator")
GOLF_BALL = 574


def patch_named(word):
    return [patch for patch in patches("imagenet-patch") if word in patch.name]


def table_1():
    """Table 1: one ImageNet-Patch patch, 500 photos"""
    clean, labels = photos()
    attacked, _, targets = pasted(clean, patches("imagenet-patch"))
    views = {"none": (clean, attacked), "TVR": (batched(TVR, clean), batched(TVR, attacked))}
    header("Model", "Defence", "k", "Clean", "Attacked", "Target hit")
    for model in MODELS:
        for defence, pair in views.items():
            before, after = (logits(images, model) for images in pair)
            for k in (1, 3):
                hits = top(before, labels, k), top(after, labels, k), top(after, targets, k)
                row(model, defence, k, *(percent(each, interval=True) for each in hits))


def table_2():
    """Table 2: universal LaVAN patches on 4, 8 and 12% of the area, ResNet-18, 300 photos"""
    clean, labels = photos(300)
    training = photos(200, "photos-train")
    header("Area", "Patches", "None", "TVR")
    for area in (0.04, 0.08, 0.12):
        for count in (1, 4):
            side = round(224 * area**0.5)
            trained = pw.attacks.universal_patch(
                classifier(),
                *training,
                target=GOLF_BALL,
                patch_size=side,
                patch_count=count,
                steps=150,
                batch_size=8,
            )
            stored = StoredPatch("golf ball", trained.patch, trained.outline, {})
            attacked, _, _ = pasted(clean, [stored], pose=universal_pose(count))
            views = (attacked, batched(TVR, attacked))
            row(f"{area:.0%}", count, *(percent(top(logits(v), labels), True) for v in views))


def _banana_scenes(limit):
    clean, labels = photos(limit)
    return [clean, *(pasted(clean, patch_named("banana"), n)[0] for n in range(1, 5))], labels


def table_3():
    """Table 3: 0 to 4 banana patches, 100 photos"""
    scenes, labels = _banana_scenes(100)
    header("Model", "Defence", *range(5))
    for name, defence in {"none": torch.clone, "LGS": pw.Cleaner("lgs"), "TVR": TVR}.items():
        defended = [batched(defence, images) for images in scenes]
        for model in MODELS:
            row(model, name, *(percent(top(logits(each, model), labels)) for each in defended))


def table_3_patchcleanser():
    """Table 3's PatchCleanser rows: 50 px, 4 masks a side, 25 photos"""
    scenes, labels = _banana_scenes(25)
    dtype = torch.bfloat16 if has_fast_bfloat16(torch.device("cpu")) else torch.float32
    header("Model", *range(5))
    for model in MODELS:
        net = classifier(model).to(dtype, memory_format=torch.channels_last)
        defended = pw.certify.PatchCleanser(net, 50, masks_per_side=4, batch_size=4)
        row(model, *(percent(top(defended(images.to(dtype)), labels)) for images in scenes))


def block_size():
    """Figure 4: the block's size, against the cornet patch, ResNet-18, 300 photos"""
    clean, labels = photos(300)
    attacked, _, _ = pasted(clean, patch_named("cornet"))
    header("Block", "Clean top-1", "Clean top-3", "Attacked top-1", "Attacked top-3")
    for block in (None, 7, 14, 28, 56, 112):
        defence = pw.Cleaner("tvr", filler="generator", block=block) if block else torch.clone
        scores = [logits(batched(defence, images)) for images in (clean, attacked)]
        row(block or "no defence", *(percent(top(s, labels, k)) for s in scores for k in (1, 3)))


def inpainting():
    """Figure 6: with and without inpainting, ResNet-18, 500 photos"""
    clean, labels = photos()
    attacked, _, _ = pasted(clean, patches("imagenet-patch"))
    header("TVR's fill", "Attacked top-1", "Attacked top-3")
    for filler in ("black", "generator"):
        scores = logits(batched(pw.Cleaner("tvr", filler=filler), attacked))
        row(filler, *(percent(top(scores, labels, k), True) for k in (1, 3)))


if __name__ == "__main__":
    run_sections(table_1, table_2, table_3, block_size, inpainting, table_3_patchcleanser)
