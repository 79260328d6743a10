"""Pretrained models of timm and torchvision."""

import difflib
import io
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any
from urllib.error import URLError

from torch import nn

from patchwash.data.class_labels import imagenet_classes
from patchwash.data.preprocess import Preprocess
from patchwash.errors import PatchwashError
from patchwash.models.classifier import Classifier
from patchwash.models.detectors.detector import not_a_classifier

TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


def load_timm(name: str) -> Classifier:
    import timm

    short = name.removeprefix("timm/")
    known = timm.list_pretrained()
    if not name.startswith(TIMM_SOURCES):
        if short not in known and short not in timm.list_models(pretrained=False):
            raise unknown("timm", short, known)
        if not timm.is_model_pretrained(short):
            raise PatchwashError(f"timm has no trained weights for {short!r}")
    net = timm.create_model(short, pretrained=True)
    return describe_timm(net, name, net.pretrained_cfg)


def describe_timm(net: nn.Module, name: str, settings: Any) -> Classifier:
    from timm.data import resolve_data_config

    count = getattr(net, "num_classes", 0)
    if not count:
        raise PatchwashError(f"{name} gives features, not classes: choose a fine-tuned variant")
    config = resolve_data_config(pretrained_cfg=settings)
    channels, height, width = config["input_size"]
    preprocess = Preprocess(
        (height, width),
        resize=(int(height / config["crop_pct"]), int(width / config["crop_pct"])),
        fit=config["crop_mode"] if config["crop_mode"] in ("squash", "border") else "cover",
        interpolation=config["interpolation"],
        channels=channels,
        border=tuple(round(255 * value) for value in config["mean"]),
    )
    names = settings.get("label_names") or imagenet_classes(count).values()
    if isinstance(names, dict):
        names = [names.get(str(index), index) for index in range(count)]
    fixed = settings.get("fixed_input_size") or hasattr(net, "patch_embed")
    return Classifier(
        net,
        name=name,
        preprocess=preprocess,
        class_names=[str(each) for each in names] or None,
        mean=config["mean"],
        std=config["std"],
        fixed_size=preprocess.size if fixed else None,
        channels=channels,
    )


def load_torchvision(name: str) -> Classifier:
    """`torchvision/resnet50` for the default weights, or `torchvision/resnet50.IMAGENET1K_V1`."""
    from torchvision import models

    architecture, _, tag = name.removeprefix("torchvision/").partition(".")
    if architecture in torchvision_detectors():
        raise not_a_classifier(name)
    if architecture not in (known := models.list_models(models)):
        raise unknown("torchvision", architecture, known)
    net, weights = pretrained(architecture, tag)
    rule = weights.transforms()
    (side,), (resized,) = rule.crop_size, rule.resize_size
    preprocess = Preprocess((side, side), (resized, resized), "cover", rule.interpolation.value)
    return Classifier(
        net,
        name=name,
        preprocess=preprocess,
        class_names=list(weights.meta["categories"]),
        mean=rule.mean,
        std=rule.std,
        fixed_size=preprocess.size if architecture.startswith(("vit_", "maxvit_")) else None,
        channels=3,
    )


def pretrained(architecture: str, tag: str) -> tuple[nn.Module, Any]:
    """A model of torchvision, and the description of its weights."""
    from torchvision import models

    choices = models.get_model_weights(architecture).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise PatchwashError(f"{architecture} has no weights {tag!r}: choose {', '.join(choices)}")
    with redirect_stdout(io.StringIO()):  # torch.hub announces each download
        # The builder would unpickle anything, so first make sure that the file is only tensors.
        try:
            weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except URLError as error:
            raise PatchwashError(
                f"cannot download the weights of {architecture}, so check your connection: "
                f"{error.reason}"
            ) from error
        net = models.get_model(architecture, weights=weights, progress=False)
    return net, weights


def torchvision_detectors() -> list[str]:
    from torchvision import models

    return models.list_models(models.detection)


def unknown(
    library: str, name: str, known: Iterable[str], what: str = "classifier"
) -> PatchwashError:
    close = difflib.get_close_matches(name, list(known), 3, 0.5)
    advice = f"did you mean {' or '.join(close)}?" if close else "see --help for the forms of name"
    return PatchwashError(f"{library} has no {what} {name!r}: {advice}")
