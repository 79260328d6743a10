import copy
import json
import random
import warnings
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from torchvision.models._meta import _COCO_CATEGORIES as COCO_91

from patchwash.data.boxed import load_boxed
from patchwash.data.picture_size import read_size
from patchwash.data.pictures import find_pictures, read_rgb
from patchwash.errors import PatchwashError

BOX, LINE = [4, 2, 14, 10], "0 0.225 0.3 0.25 0.4"  # the white part of a 40 x 20 photo
NAMES = ["N/A", "person", "car"]


def coco(name="a.png", bbox=(4, 2, 10, 8), size=(40, 20), category="person", **more):
    return {
        "images": [{"id": 7, "file_name": name, "width": size[0], "height": size[1]}],
        "annotations": [{"image_id": 7, "category_id": 5, "bbox": list(bbox), **more}],
        "categories": [{"id": 9, "name": "unused"}, {"id": 5, "name": category}],
    }


def write(root, files):
    """A number stands for a photo with that EXIF orientation, and a dictionary for JSON."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, int):
            image, exif = Image.new("RGB", (40, 20)), Image.Exif()
            image.paste("white", BOX)
            exif[274] = content
            image.save(path, exif=exif)
        else:
            text = content if isinstance(content, str) else json.dumps(content)
            path.write_text(text, encoding="utf-8", newline="")
    return root


def people(path, names=NAMES):
    return [each.of(1).round(decimals=3).tolist() for each in load_boxed(path).objects(names)]


def white_box(image):
    rows, columns = torch.where(image[0] > 0.5)
    return torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).tolist()


COCO_ROOT = {
    "annotations/instances_val2017.json": coco(),
    "annotations/captions_val2017.json": coco() | {"categories": None},
    "annotations/instances_train2017.json": coco(bbox=(0, 0, 5, 5)),
}
SPLIT_TEXT = {"images/val/a.png": 1, "images/train/a.png": 1, "labels/val/a.txt": LINE}
SPLIT_JSON = {
    f"{s}/{n}": c for s in ("train", "valid") for n, c in [("a.png", 1), ("l.json", coco())]
}
SHARED = coco("val/a.png")
SHARED["images"].append({"id": 8, "file_name": "train/a.png"})
SHARED_JSON = {"val/a.png": 1, "train/a.png": 1, "annotations.json": SHARED}
DARKNET = {"obj/a.png": 1, "obj/b.png": 1, "obj/a.txt": LINE, "obj.names": "person"}
DARKNET |= {"train.txt": "data/obj/b.png", "valid.txt": "data/obj/a.png"}


@pytest.mark.parametrize(
    ("files", "given"),
    [
        ({"a.png": 1, "unlisted.png": 1, "annotations.json": coco(), "other.json": "{"}, ""),
        ({"a.png": 1, "a-set.json": coco(), "coco_results.json": "[]"}, ""),
        ({"train/a.png": 1, "train/_annotations.coco.json": coco()}, ""),
        ({"images/a.png": 1, "result.json": coco("C:\\me\\images\\A.PNG")}, ""),
        ({"images/a.png": 1, "annotations/instances_default.json": coco()}, "images"),
        ({"street/a.png": 1, "street.json": coco()}, "street"),
        (COCO_ROOT | {"val2017/a.png": 1, "train2017/a.png": 1}, "val2017"),
        (COCO_ROOT | {"images/val2017/a.png": 1}, "images/val2017"),
        (COCO_ROOT | {"val2017/a.png": 1, "train2017/a.png": 1}, next(iter(COCO_ROOT))),
        (SPLIT_JSON, "valid"),
        (SHARED_JSON, "val"),
        ({"a.png": 1, "a.txt": LINE, "compose.yaml": "{{"}, ""),
        ({"a.png": 1, "Labels/A.TXT": LINE}, ""),
        ({"photos/a.png": 1, "labels/a.png.txt": LINE}, "photos"),
        ({"Images/val/a.png": 1, "labels/Val/a.txt": LINE}, ""),
        (SPLIT_TEXT, "images/val"),
        (DARKNET, "valid.txt"),
    ],
)
def test_layouts(tmp_path, files, given):
    assert people(write(tmp_path, files) / given) == [[BOX]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (SPLIT_TEXT, r"several splits \(train, val\).*images.val"),
        (SPLIT_JSON, "several splits"),
        (SHARED_JSON, "several splits"),
        (DARKNET, "several splits.*valid.txt"),
        ({"day_train/a.png": 1, "day_test/a.png": 1}, "several splits"),
        (COCO_ROOT | {"val2017/a.png": 1}, "several label files"),
        ({"a.png": 1, "a.xml": "<annotation/>"}, "looks like labels"),
        ({"a.png": 1, "_annotations.csv": "a.png,1,2,3,4"}, "looks like labels"),
        ({"x/a.png": 1, "x/annotations.json": coco(), "y/a.png": 1}, "looks like labels"),
        ({"images/a.png": 1, "labels/b.txt": LINE}, "would need a.txt"),
        ({"a.png": 1, "mine.json": '{"images": ['}, "not valid JSON"),
        ({"b.png": 1, "l.json": coco()}, "no picture 'a.png'"),
        ({"a.png": 1, "l.json": coco(bbox=(0.1, 0.1, 0.2, 0.4))}, "in pixels"),
        ({"a.png": 1, "l.json": coco(bbox=(20, 5, 38, 18))}, "x1, y1, x2, y2"),
        ({"a.png": 1, "l.json": coco(bbox=(50, 5, 3, 3))}, "outside"),
        ({"a.png": 1, "l.json": coco(bbox=(5, 5, -3, 3))}, r"annotations\[0\]: bbox"),
        ({"a.png": 1, "l.json": coco(size=(20, 40))}, "as 20 x 40, but the picture is 40 x 20"),
        ({"a.png": 1, "l.json": coco(image_id=8)}, "image_id 8 is not listed"),
        ({"a.png": 1, "l.json": coco(category="pedestrian")}, "'pedestrian'.*'person'.*rename"),
        ({"a.png": 1, "l.json": coco(category="1")}, "none of the classes"),
        ({"a.png": 3, "l.json": coco()}, "orientation 3.*before or after"),
        ({"a.png": 6, "l.json": coco(size=(None, None))}, "orientation 6"),
        ({"a.png": 1, "a.txt": "\n0 9 6 10 8"}, "line 2: 9 is not a share"),
        ({"a.png": 1, "a.txt": LINE + " 0.9"}, "confidence"),
        ({"a.png": 1, "a.txt": "0 nan 0.5 0.1 0.1"}, "not a share"),
        ({"a.png": 1, "a.txt": "0 1.4 0.5 0.1 0.1"}, "outside"),
        ({"a.png": 1, "a.txt": "a photo of a box"}, "is not like"),
        ({"a.png": 1, "a.txt": "2" + LINE[1:]}, "has class 2.*classes.txt"),
        ({"a.png": 1, "a.txt": "1" + LINE[1:], "classes.txt": "person"}, "counted from 0"),
        ({"a.png": 1, "a.txt": LINE, "classes.txt": "a", "obj.names": "b"}, "differently"),
        ({"a.png": 1, "a.txt": LINE, "classes.txt": ""}, "names no classes"),
        ({"a.png": 1, "a.txt": LINE, "data.yaml": "nc: 1"}, "names no classes"),
        ({"a.png": 1, "l.json": coco(bbox=("n/a", None, 3, 3))}, "bbox must be"),
        ({"a.png": "text", "a.txt": LINE}, "cannot read .*a.png"),
        ({"a.png": 1, "labels.csv": "a.png,3"}, "have no labels"),
        ({}, "no pictures"),
    ],
)
def test_mistakes_are_named(tmp_path, files, message):
    with pytest.raises(PatchwashError, match=message):
        people(write(tmp_path, files))


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff# note\r\n\r\n {LINE} \r\n{LINE}\r\n",
        LINE.replace(" ", "\t"),
        LINE.replace(" ", ","),
        LINE.replace(" ", ", "),
        LINE.replace(".", ",").replace(" ", ";"),
        "0.0 2.25e-1 .3 0.25 0.4\n0 0.5 0.5 0 0",
        "0 0.1 0.1 0.35 0.2 0.2 0.5",
    ],
)
def test_text_as_people_write_it(tmp_path, text):
    assert people(write(tmp_path, {"a.png": 1, "a.txt": text, "b.png": 1})) == [[BOX], []]


def test_text_as_powershell_redirects_it(tmp_path):
    folder = write(tmp_path, {"a.png": 1})
    (tmp_path / "a.txt").write_bytes(f"{LINE}\r\n".encode("utf-16"))
    assert people(folder) == [[BOX]]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + json.dumps(coco(category=" Person")),
        coco(bbox=("4", "2", "10.0", 8), size=("40", "20"), image_id="7", iscrowd="0"),
        coco(bbox=(8, 4, 20, 16), size=(80, 40), category_id=5.0, iscrowd=None),
        coco(bbox=(), size=(0, 0), segmentation=[[4, 2, 14, 4, 8, 6], [5, 5, 6, 10, 7, 7]]),
    ],
)
def test_json_as_exporters_write_it(tmp_path, content):
    assert people(write(tmp_path, {"a.png": 1, "l.json": content})) == [[BOX]]


@pytest.mark.parametrize(
    "names",
    [
        {"data.yaml": "nc: 2\nnames: [no, person]"},
        {"data.yml": "names:\n  1: person\n  0: no", "classes.txt": "no\r\nperson\r\n\r\n"},
        {"valid/labels/classes.txt": "no\nPerson", "data.yaml": "names: [a, b]"},
    ],
)
def test_class_names_are_found(tmp_path, names):
    files = {"valid/images/a.png": 1, "valid/labels/a.txt": "1" + LINE[1:]}
    folder = write(tmp_path, files | names) / "valid"
    assert load_boxed(folder).class_names[0] == "no"
    assert people(folder) == [[BOX]]


def test_keypoints_are_not_a_polygon(tmp_path):
    files = {"a.png": 1, "a.txt": LINE + " 0.9 0.9", "d.yaml": "names: [person]\nkpt_shape: [1, 2]"}
    assert people(write(tmp_path, files)) == [[BOX]]


def test_numbers_count_the_detectors_real_classes(tmp_path):
    lines = "\n".join(f"{number}{LINE[1:]}" for number in (0, 11, 62, 79))
    data = load_boxed(write(tmp_path, {"a.png": 1, "a.txt": lines}))
    gaps_named = [name.replace("N/A", f"thing {n}") for n, name in enumerate(COCO_91)]
    for names in COCO_91, gaps_named:
        labels = data.objects(names)[0].labels
        assert [names[n] for n in labels] == ["person", "stop sign", "tv", "toothbrush"]
    assert data.objects(["__background__", "person"])[0].labels.tolist() == [1]
    with pytest.raises(PatchwashError, match=r"classes\.txt"):
        data.objects(["car"])


def test_classes_are_dropped_aloud_only_if_they_might_have_another_name(tmp_path):
    lines = "\n".join(f"{number}{LINE[1:]}" for number in range(3))
    files = {"a.png": 1, "a.txt": lines, "obj.names": "pedestrian\ntvmonitor\npottedplant"}
    data = load_boxed(write(tmp_path, files))
    with pytest.warns(UserWarning, match="'pedestrian'.*'person'.*rename"):
        assert data.objects(COCO_91)[0].labels.tolist() == [72, 64]
    with warnings.catch_warnings(action="error"):
        assert data.objects(["tv"])[0].labels.tolist() == [0]


def test_crowds_are_kept_apart(tmp_path):
    (found,) = load_boxed(write(tmp_path, {"a.png": 1, "l.json": coco(iscrowd=1)})).objects(NAMES)
    assert (found.crowd.tolist(), len(found.of(1))) == ([True], 0)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn", ["stored", "upright", "text"])
def test_boxes_land_on_the_upright_picture(tmp_path, orientation, drawn):
    image = load_boxed(write(tmp_path, {"a.png": orientation})).images[0]
    (left, top, right, bottom), (height, width) = white_box(image), image.shape[1:]
    bbox = [left, top, right - left, bottom - top]
    content = coco() if drawn == "stored" else coco(bbox=bbox, size=(width, height))
    # A quarter turn in the same file shows what the tool did with half turns and mirrors.
    sides = (40, 20) if drawn == "stored" else (20, 40)
    content["images"].append({"id": 8, "file_name": "b.png", "width": sides[0], "height": sides[1]})
    shares = np.array([(left + right) / 2, (top + bottom) / 2, *bbox[2:]]) / (2 * [width, height])
    labels = {"a.txt": " ".join(map(str, [0, *shares]))} if drawn == "text" else {"l.json": content}
    assert people(write(tmp_path, {"b.png": 6} | labels))[0] == [[left, top, right, bottom]]


@pytest.mark.parametrize("ending", ["jpg", "png", "webp", "avif", "tiff", "bmp", "gif"])
def test_sizes_come_from_headers(tmp_path, monkeypatch, ending):
    path = write(tmp_path, {f"a.{ending}": 6, "a.txt": LINE}) / f"a.{ending}"
    height, width, _ = read_rgb(path).shape
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    monkeypatch.setattr("patchwash.data.frame.Frame.__post_init__", None)
    assert np.allclose(people(tmp_path), np.array(BOX) * (2 * [width / 40, height / 20]))


def test_photos_without_labels(tmp_path):
    data = load_boxed(write(tmp_path, {"b.png": 1, "a.png": 6, "readme.txt": "hello"}))
    assert (data.labelled, data.class_names, len(data), len(data.first(None))) == (
        False,
        None,
        2,
        2,
    )
    assert [image.shape for image in data.images] == [(3, 40, 20), (3, 20, 40)]
    assert data.first(1).paths == data.images[:1].paths == [tmp_path / "a.png"]
    assert data.images[-1].max() == 1


JUNK = [None, True, -1, 1e400, 10**400, float("nan"), "", "x", "\0", "a" * 300, [], [[]], {}, [1]]
JUNK += [[[1, 2, 3]], [None] * 4, [1e-320] * 4, 1e-320, {"a": 1}]


@pytest.mark.filterwarnings("ignore:boxes of", "error::RuntimeWarning")
def test_damaged_labels_give_a_message_or_valid_boxes(tmp_path):
    rng = random.Random(0)
    clean = coco(iscrowd=0, segmentation=[[4, 2, 14, 4, 8, 10]])
    texts = {"a.txt": f"{LINE}\n1 0.1 0.1 0.3 0.2 0.2 0.5", "d.yaml": "names: {0: person, 1: car}"}
    folders = [write(tmp_path / name, {"a.png": 1}) for name in ("json", "text")]
    for _ in range(150):
        content = copy.deepcopy(clean)
        for entry in rng.choices([content, *(rows[-1] for rows in content.values())], k=2):
            entry[rng.choice(list(entry))] = rng.choice(JUNK)
        name = rng.choice(list(texts))
        at, junk = rng.randrange(len(texts[name])), rng.choice([*"-,;e9\0\n[*&!:\"'é ", "inf"])
        damaged = texts | {name: texts[name][:at] + junk + texts[name][at + rng.randint(0, 3) :]}
        for folder, files in zip(folders, [{"l.json": content}, damaged], strict=True):
            with suppress(PatchwashError):
                boxes = load_boxed(write(folder, files)).objects(NAMES)[0].boxes
                assert ((boxes >= 0) & (boxes <= torch.tensor([40, 20, 40, 20]))).all()


def test_sizes_agree_with_the_decoders(shared_data):
    for path in find_pictures(shared_data / "formats"):
        try:
            shape = read_rgb(path).shape
        except PatchwashError:
            continue
        assert shape[1::-1] == read_size(path)[:2], path


def test_real_labels(shared_data):
    rows = json.loads((shared_data / "people-eval/annotations.json").read_text())["annotations"]
    boxes = torch.cat([o.of(1) for o in load_boxed(shared_data / "people-eval").objects(COCO_91)])
    assert np.allclose(boxes, [[x, y, x + w, y + h] for x, y, w, h in (r["bbox"] for r in rows)])
    files = (shared_data / "coco-yolo/labels/val").iterdir()
    numbers = [line.split()[0] for file in files for line in file.read_text().splitlines()]
    data = load_boxed(shared_data / "coco-yolo/images/val")
    labels = torch.cat([each.labels for each in data.objects(COCO_91)]).tolist()
    assert (len(data), len(labels), labels.count(1)) == (128, len(numbers), numbers.count("0"))
