"""The attacks of `patchwash attack`, each with the options that it takes."""

from pathlib import Path
from typing import Any

from patchwash.errors import PatchwashError

_SHAPE = ("patch_size", "patch_count", "shape", "smooth", "print_size")
_POSE = ("rotation", "shift", "camera")
_GRADIENT = ("steps", "through", "eot_samples")
_HIDING = ("stealth", "disguise")
_PATCH = ("tv_weight", "print_weight", "palette", *_HIDING, *_GRADIENT, *_SHAPE, *_POSE)
_BALL = ("eps", "norm")

_PHYSICAL = {
    "paste": ("patch", "patch_count", "print_size", *_POSE),
    "lavan": _PATCH,
    "universal-patch": ("batch_size", *_PATCH),
    "patch-search": ("queries", *_SHAPE),
    "eot-image": ("steps", "eps", "lab_weight"),
}
MINIMUM_NORM = {
    "fmn": ("norm", *_GRADIENT),
    "deepfool": ("norm", *_GRADIENT),
    "carlini-wagner": ("norm", "kappa", *_GRADIENT),
    "lbfgs": _GRADIENT,
    "jsma": _GRADIENT,
    "zoo": ("queries",),
    "boundary": ("queries",),
}
ATTACKS = {
    **_PHYSICAL,
    "fgsm": (*_BALL, "through", "eot_samples"),
    "bim": ("step_size", *_BALL, *_GRADIENT),
    "least-likely": ("step_size", *_BALL, *_GRADIENT),
    "pgd": ("step_size", "restarts", *_BALL, *_GRADIENT),
    "apgd": ("loss", "restarts", *_BALL, *_GRADIENT),
    "universal-perturbation": ("batch_size", *_BALL, *_GRADIENT),
    **MINIMUM_NORM,
    "square": ("queries", *_BALL),
    "bandits": ("queries", *_BALL),
    "spsa": ("queries", "eps"),
    "one-pixel": ("queries", "pixels"),
    "transfer": ("source", "steps", *_BALL),
    "substitute": ("queries", "steps", *_BALL),
}
BY_LABELS = ("boundary", "transfer", "substitute")


def parse_palette(text: str) -> tuple[tuple[float, ...], ...]:
    from PIL import ImageColor

    try:
        colours = [ImageColor.getrgb(name.strip()) for name in text.split(",")]
    except ValueError as error:
        raise PatchwashError(f"--palette: {error}") from error
    return tuple(tuple(v / 255 for v in colour[:3]) for colour in colours)


def read_stencil(path: Path) -> Any:
    """An H x W mask: where a picture is opaque or, if it all is, white."""
    from patchwash.data.patch_file import load_patch

    stencil = load_patch(path)
    return (stencil.colours.mean(0) if stencil.outline.eq(1).all() else stencil.outline) > 0.5


def whole_levels(eps: float) -> float:
    """The part of a budget that an 8-bit picture can hold."""
    if not (levels := int(eps * 255 + 1 / 8)):  # 0.031 means 8/255
        raise PatchwashError("a change under 1/255 cannot be saved in an 8-bit picture")
    return levels / 255


def needs_gradients(method: str) -> bool:
    return not {"patch", "queries", "source"} & {*ATTACKS[method]}


def keywords_for(method: str, given: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The options as the Python functions take them, for images of this shape."""
    if method in _PHYSICAL and method != "eot-image":
        return _patch_keywords(method, given)
    from patchwash.models.load import load_classifier
    from patchwash.threats.ball import chosen_eps, parse_norm

    keywords = given | ({} if method in _PHYSICAL else {"eight_bit": True})
    if "source" in given:
        keywords["source"] = [load_classifier(name) for name in given["source"]]
    if "eps" in ATTACKS[method]:
        norm = parse_norm(given.get("norm", "linf"))
        usual = 16 / 255 if method == "eot-image" else None
        keywords["eps"] = eps = chosen_eps(given.get("eps", usual), norm, shape)
        whole = whole_levels(eps)
        if norm == "linf":
            keywords["eps"] = whole
    return keywords


def _patch_keywords(method: str, given: dict[str, Any]) -> dict[str, Any]:
    from dataclasses import replace

    from patchwash.attacks import Camera, Pose
    from patchwash.attacks.trained_patch import universal_pose
    from patchwash.scene.pose import imagenet_patch_pose

    keywords = {k: v for k, v in given.items() if k not in (*_POSE, "print_size", "patch")}
    count = keywords.get("patch_count", 1)
    if given.get("camera") or given.keys() & {"rotation", "shift"}:
        poses = {"paste": imagenet_patch_pose(count), "universal-patch": universal_pose(count)}
        pose = poses.get(method, Pose())
        if given.get("camera"):
            keywords["camera"] = Camera()
            pose = replace(pose, scale=(0.8, 1.1), perspective=0.15, bilinear=True)
        keywords["pose"] = replace(
            pose, **{k: given[k] for k in ("rotation", "shift") if k in given}
        )
    if given.get("shape", "").lower() in ("square", "round"):
        keywords["shape"] = given["shape"].lower()
    elif "shape" in given:
        keywords["shape"] = read_stencil(Path(given["shape"]))
    if "palette" in given:
        if not given.get("print_weight"):
            raise PatchwashError("a palette needs a print weight above 0")
        keywords["palette"] = parse_palette(given["palette"])
    return keywords
