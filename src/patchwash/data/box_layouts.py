"""Find the box labels that belong to a folder of photos."""

import os
import re
from pathlib import Path
from typing import Any

from patchwash.data.coco_json import list_coco, read_json
from patchwash.data.label_table import PictureFinder
from patchwash.data.objects import BoxListing
from patchwash.data.pictures import PICTURE_ENDINGS, find_pictures
from patchwash.data.yolo_text import entries_of, find_label_files, list_yolo, read_lines
from patchwash.errors import PatchwashError

_SPLITS = r"(train(ing|val)?|val(id(ation)?)?|eval|dev|test(ing)?)"
_SPLIT = re.compile(rf"(?i)(?<![a-z]){_SPLITS}(?![a-z])")
_ONLY_SPLIT = re.compile(rf"(?i)(obj_)?{_SPLITS}(_data|[-_]?\d*)")
_PLAIN_FOLDER = re.compile(r"(?i)(jpeg)?images|labels|data|obj")
_LABELS_NAME = re.compile(r"(?i)annotation|instances|labels.*\.json|coco")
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
        return _with_text_labels(path.parent, _read_picture_list(path))
    advice = "the folder of one split's pictures" if "ml" in path.suffix else _LAYOUTS
    raise PatchwashError(f"{path} is neither COCO JSON nor a list of pictures: give {advice}")


def _list_folder(folder: Path) -> BoxListing | list[Path]:
    pictures = find_pictures(folder)
    if not pictures:
        raise PatchwashError(f"{folder} holds no pictures: give {_LAYOUTS}")
    inner = Path(os.path.commonpath([picture.parent for picture in pictures]))
    for home in dict.fromkeys([folder, inner]):
        if listing := _with_json_labels(home, pictures):
            _refuse_several(folder, "splits", _split_folders(folder, listing.paths))
            return listing
    _refuse_several(folder, "splits", _split_folders(folder, pictures))
    _refuse_several(folder, "splits", [*filter(_is_split_list, entries_of(folder).values())])
    return _with_text_labels(folder, pictures)


def _refuse_several(folder: Path, what: str, found: list[Path]) -> None:
    if len(found) > 1:
        names = ", ".join(dict.fromkeys(each.name for each in found))
        raise PatchwashError(f"{folder} has several {what} ({names}): name one, as in {found[-1]}")


def _split_folders(folder: Path, pictures: list[Path]) -> list[Path]:
    found: set[Path] = set()
    for parent in {picture.parent for picture in pictures if picture.is_relative_to(folder)}:
        below = [each for each in (parent, *parent.parents) if folder in each.parents]
        found.update([each for each in below if _SPLIT.search(each.name)][:1])
    return sorted(found)


def _is_split_list(file: Path) -> bool:
    """Darknet's train.txt, and not the labels of train_01.jpg."""
    if file.suffix.lower() != ".txt" or not _SPLIT.search(file.stem):
        return False
    return Path(next(iter(read_lines(file).values()), "")).suffix.lower() in PICTURE_ENDINGS


def _read_picture_list(file: Path) -> list[Path]:
    finder, lines = PictureFinder(file.parent), read_lines(file)
    if not lines:
        raise PatchwashError(f"{file} lists no pictures")
    return sorted({file.parent / finder.find(n, f"{file}, line {i}") for i, n in lines.items()})


def _up_to_root(folder: Path) -> list[Path]:
    """The folder and those above it, as far as the first that is named for the data set."""
    inner = _ONLY_SPLIT.fullmatch(folder.name) or _PLAIN_FOLDER.fullmatch(folder.name)
    inner = inner or re.fullmatch("(?i)images|labels", folder.parent.name)
    return [folder, *(_up_to_root(folder.parent) if inner else [])]


def _files_at(home: Path) -> list[Path]:
    inner = entries_of(home).get("annotations")
    return [*entries_of(home).values(), *(entries_of(inner).values() if inner else ())]


def _with_text_labels(folder: Path, pictures: list[Path]) -> BoxListing | list[Path]:
    files = find_label_files(pictures)
    for picture, file in zip(pictures, files, strict=True):
        if file:
            homes = {*_up_to_root(file.parent), *_up_to_root(picture.parent), *_up_to_root(folder)}
            return list_yolo(pictures, files, sorted(homes, key=lambda f: (-len(f.parts), f)))
    _refuse_unread_labels(pictures)
    return pictures


def _refuse_unread_labels(pictures: list[Path]) -> None:
    """Labels that are not read must not pass for no labels."""
    stems = {picture.stem.casefold() for picture in pictures}
    parents = {picture.parent for picture in pictures}
    for home in sorted({home for parent in parents for home in _up_to_root(parent)}):
        for file in _files_at(home):
            own = file.stem.casefold() in stems
            own |= home in parents and bool(_LABELS_NAME.search(file.name))
            if own and file.suffix.lower() in (".csv", ".json", ".txt", ".xml"):
                raise PatchwashError(
                    f"{file} looks like labels, but not like one COCO JSON or YOLO text for all "
                    f"these photos: convert it, or move it away to go without labels"
                )


def _with_json_labels(folder: Path, pictures: list[Path]) -> BoxListing | None:
    stems = {picture.stem.casefold() for picture in pictures}
    homes = _up_to_root(folder)
    for home in dict.fromkeys([*homes, folder.parent]):
        files = [f for f in _files_at(home) if f.suffix.lower() == ".json"]
        files = [f for f in files if f.stem.casefold() not in stems]
        # Above the folder, a file that names it is its own, and one that names no split is shared.
        words = [w for w in folder.relative_to(home).parts if not _PLAIN_FOLDER.fullmatch(w)]
        own = [file for file in files if all(_is_named_after(file, word) for word in words)]
        shared = [file for file in files if home in homes and not _SPLIT.search(file.stem)]
        found = _coco_files(own or shared)
        _refuse_several(folder, "label files", list(found))
        for file, content in found.items():
            if own:
                return list_coco(file, content, _picture_folder(file) if home == folder else folder)
            return list_coco(file, content, _picture_folder(file), within=folder)
    return None


def _coco_files(files: list[Path]) -> dict[Path, Any]:
    """Those with COCO's keys, and their contents. Damaged labels are an error, other JSON not."""
    found = {}
    for file in files:
        if _NOT_BOXES.match(file.name):
            continue
        if _LABELS_NAME.search(file.name) or b'"images"' in file.read_bytes():
            content = read_json(file)
            if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
                found[file] = content
    return found


def _is_named_after(file: Path, word: str) -> bool:
    return bool(re.search(rf"(?i)(^|[-_. ]){re.escape(word)}($|[-_. ])", file.stem))


def _picture_folder(file: Path) -> Path:
    """For annotations/instances_X.json, X/ or images/X/. Otherwise, all that is beside it."""
    root = file.parent.parent if file.parent.name.lower() == "annotations" else file.parent
    images = entries_of(root).get("images")
    beside = [*entries_of(root).values(), *(entries_of(images).values() if images else ())]
    named = [folder for folder in beside if _is_named_after(file, folder.name)]
    return next((folder for folder in named if find_pictures(folder)), root)
