"""Find the box labels that belong to a folder of photos."""

import os
import re
from pathlib import Path

from patchwash.data.coco_json import is_coco, list_coco, read_json
from patchwash.data.label_table import PictureFinder
from patchwash.data.objects import BoxListing
from patchwash.data.pictures import find_pictures
from patchwash.data.yolo_text import entries_of, find_label_files, list_yolo, read_lines
from patchwash.errors import PatchwashError

_SPLIT = re.compile(r"(?i)(obj_)?(train(ing|val)?|val(id(ation)?)?|eval|test(ing)?)([-_\d].*)?")
_PLAIN_FOLDER = re.compile(r"(?i)(jpeg)?images|labels|data|obj")
_LABELS_NAME = re.compile(r"(?i)annotation|instances|labels|coco")
_NOT_BOXES = re.compile(r"(?i)captions|person_keypoints|panoptic|stuff|image_info")
_LAYOUTS = "a folder of photos, with COCO JSON, YOLO text or no labels"


def list_boxed(path: Path) -> BoxListing | list[Path]:
    """The labelled pictures at `path`, or just the pictures if they have no labels."""
    path = Path(os.path.normpath(path.expanduser().absolute()))
    if not path.exists():
        raise PatchwashError(f"{path} does not exist: the data should be {_LAYOUTS}")
    if path.is_dir():
        return _list_folder(path)
    if path.suffix.lower() == ".json":
        return list_coco(path, read_json(path), _picture_folder(path))
    if path.suffix.lower() == ".txt":
        return _with_text_labels(path, _read_picture_list(path))
    raise PatchwashError(f"{path} is neither COCO JSON nor a list of pictures: give {_LAYOUTS}")


def _list_folder(folder: Path) -> BoxListing | list[Path]:
    pictures = find_pictures(folder)
    if not pictures:
        raise PatchwashError(f"{folder} holds no pictures: give {_LAYOUTS}")
    if listing := _with_json_labels(folder, pictures):
        return listing
    parts = {(p.parent.relative_to(folder).parts) for p in pictures}
    splits = {
        next((Path(*each[: i + 1]) for i, part in enumerate(each) if _SPLIT.fullmatch(part)), None)
        for each in parts
    }
    lists = [f for f in entries_of(folder).values() if f.suffix == ".txt" and _is_split_list(f)]
    for found in sorted(folder / split for split in splits if split), lists:
        if len(found) > 1:
            raise PatchwashError(
                f"{folder} holds several splits ({', '.join(each.name for each in found)}): "
                f"name one, such as {found[-1]}"
            )
    return _with_text_labels(folder, pictures)


def _is_split_list(file: Path) -> bool:
    """Darknet's train.txt, and not the labels of train_01.jpg."""
    lines = read_lines(file).values() if _SPLIT.fullmatch(file.stem) else ()
    return bool(re.search(r"\.[a-zA-Z]{3,4}$", next(iter(lines), "")))


def _read_picture_list(file: Path) -> list[Path]:
    finder, lines = PictureFinder(file.parent), read_lines(file)
    if not lines:
        raise PatchwashError(f"{file} lists no pictures")
    return sorted({file.parent / finder.find(n, f"{file}, line {i}") for i, n in lines.items()})


def _up_to_root(folder: Path) -> list[Path]:
    """The folder and those above it, as far as the first that is named for the data set."""
    plain = _SPLIT.fullmatch(folder.name) or _PLAIN_FOLDER.fullmatch(folder.name)
    below_plain = folder.parent.name.lower() in ("images", "labels")
    return [folder, *(_up_to_root(folder.parent) if plain or below_plain else [])]


def _with_text_labels(path: Path, pictures: list[Path]) -> BoxListing | list[Path]:
    files = find_label_files(pictures)
    for picture, file in zip(pictures, files, strict=True):
        if file:
            homes = {*_up_to_root(file.parent), *_up_to_root(picture.parent)}
            homes.add(path if path.is_dir() else path.parent)
            return list_yolo(pictures, files, sorted(homes, key=lambda f: (-len(f.parts), f)))
    _refuse_other_labels(path, pictures)
    return pictures


def _refuse_other_labels(path: Path, pictures: list[Path]) -> None:
    """Labels that cannot be read must not pass for no labels."""
    stems = {picture.stem.casefold() for picture in pictures}
    for home in _up_to_root(pictures[0].parent):
        for folder in filter(None, (home, entries_of(home).get("annotations"))):
            for file in entries_of(folder).values():
                if file.suffix.lower() in (".xml", ".json") and file.stem.casefold() in stems:
                    raise PatchwashError(
                        f"{file} looks like labels for {path}, but only COCO JSON and YOLO text "
                        "are read: convert them, or move them away to go without labels"
                    )


def _with_json_labels(folder: Path, pictures: list[Path]) -> BoxListing | None:
    stems = {picture.stem.casefold() for picture in pictures}
    homes = _up_to_root(folder)
    # Further up, a file must be named after this folder, unless that is just "images".
    words = [home.name for home in homes[:-1] if not _PLAIN_FOLDER.fullmatch(home.name)]
    for home in dict.fromkeys([*homes, folder.parent]):
        inner = entries_of(home).get("annotations")
        files = [*entries_of(home).values(), *(entries_of(inner).values() if inner else ())]
        files = [f for f in files if f.suffix.lower() == ".json" and f.stem.casefold() not in stems]
        for word in words if home in homes else [folder.name]:
            if word not in home.parts[len(homes[-1].parts) :] or home not in homes:
                files = [file for file in files if _is_named_after(file, word)]
        contents = {file: read_json(file) for file in files if not _NOT_BOXES.match(file.name)}
        found = [f for f, c in contents.items() if is_coco(c) or _LABELS_NAME.search(f.name)]
        if len(found) > 1:
            raise PatchwashError(
                f"{folder} has several label files ({', '.join(file.name for file in found)}): "
                f"name one, such as {found[-1]}"
            )
        if found:
            inside = _picture_folder(found[0]) if home == folder else folder
            return list_coco(found[0], contents[found[0]], inside)
    return None


def _is_named_after(file: Path, word: str) -> bool:
    return bool(re.search(rf"(?i)(^|[-_. ]){re.escape(word)}($|[-_. ])", file.stem))


def _picture_folder(file: Path) -> Path:
    """For annotations/instances_X.json, X/ or images/X/. Otherwise, all that is beside it."""
    root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    images = entries_of(root).get("images")
    beside = [*entries_of(root).values(), *(entries_of(images).values() if images else ())]
    named = [f for f in beside if f.is_dir() and _is_named_after(file, f.name) and f != file.parent]
    return next((folder for folder in named if find_pictures(folder)), root)
