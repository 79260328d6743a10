"""Image classifiers of transformers, by name or from a folder."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from patchwash.data.preprocess import Fit, Preprocess
from patchwash.errors import PatchwashError, check_extra
from patchwash.models.classifier import Classifier
from patchwash.models.detectors.detector import not_a_classifier
from patchwash.models.zoo import load_timm

_FITS: tuple[Fit, ...] = ("cover", "squash")


class _ToBGR(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.flip(1)


def read_config(name: str) -> Any:
    check_extra("transformers", name)
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if Path(name).is_dir():
            raise
        raise PatchwashError(
            f"{name} is not a folder, and cannot be downloaded from Hugging Face: "
            "check the name, your connection and your access to it"
        ) from error


def detects_objects(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES

    return config.model_type in MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES


def load_pretrained(auto_class: str, name: str, what: str) -> Any:
    import transformers

    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, keywords: bar(*args, **{**keywords, "disable": True})
    )
    try:
        net, report = getattr(transformers, auto_class).from_pretrained(
            name,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    finally:
        transformers.logging.set_tqdm_hook(hook)
    if missing := sorted(report["missing_keys"]):
        raise PatchwashError(f"{name} is not a trained {what}: it has no weights for {missing[0]}")
    return net


def load_hugging_face(name: str) -> Classifier:
    config = read_config(name)
    import transformers

    if config.model_type == "timm_wrapper":
        return load_timm(f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}")
    if detects_objects(config):
        raise not_a_classifier(name)
    net = load_pretrained("AutoModelForImageClassification", name, "image classifier")
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    names = [str(net.config.id2label[index]) for index in range(net.config.num_labels)]
    return _describe(net, name, processor, None if names[0] == "LABEL_0" else names)


def _describe(net: Any, name: str, processor: Any, class_names: list[str] | None) -> Classifier:
    """Processors read the same settings in different ways, so watch what this one does."""
    channels = getattr(net.config, "num_channels", 3)

    def process(pixels: np.ndarray) -> Tensor:
        picture = Image.fromarray(pixels).convert("L" if channels == 1 else "RGB")
        return processor(picture, return_tensors="pt")["pixel_values"][0]

    noise = np.random.default_rng(0).integers(0, 256, (97, 131, 3), np.uint8)
    black, white = (process(np.full_like(noise, level))[:, :1, :1] for level in (0, 255))
    wanted = (process(noise) - black) / (white - black)
    flipped = getattr(processor, "do_flip_channel_order", False)
    wanted = wanted.flip(0) if flipped else wanted
    for preprocess in _candidates(processor, wanted):
        if (preprocess(noise) - wanted).abs().max() < 2.5 / 255:
            break
    else:
        raise PatchwashError(
            f"cannot reproduce the preprocessing of {name} ({type(processor).__name__}): "
            "wrap the model in a module of your own, and name it as file.py:attribute"
        )
    fixed_size = preprocess.size if hasattr(net.config, "image_size") else None
    if flipped:
        net, black, white = nn.Sequential(_ToBGR(), net), black.flip(0), white.flip(0)
    return Classifier(
        net,
        name=name,
        preprocess=preprocess,
        class_names=class_names,
        mean=(black / (black - white)).flatten().tolist(),
        std=(1 / (white - black)).flatten().tolist(),
        fixed_size=fixed_size,
        channels=channels,
    )


def _candidates(processor: Any, wanted: Tensor) -> Iterator[Preprocess]:
    channels, height, width = wanted.shape
    size = dict(processor.size)
    box = [size.get(side) or size.get("shortest_edge") or height for side in ("height", "width")]
    for share, fit in product((1, getattr(processor, "crop_pct", None) or 1, 224 / 256), _FITS):
        yield Preprocess(
            (height, width),
            resize=(int(box[0] / share), int(box[1] / share)),
            fit=fit,
            interpolation=Image.Resampling(processor.resample).name.lower(),
            channels=channels,
            like_transformers=True,
        )
