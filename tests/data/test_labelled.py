import gzip
import struct

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from patchwash.data.class_labels import imagenet_classes
from patchwash.data.labelled import list_labelled, preprocess_for, read_listing
from patchwash.errors import PatchwashError

PETS = ["cat", "sea lion, seal", "dog", "fish"]


def save(folder, *names, size=(6, 4)):
    for index, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, (index, 0, 0)).save(folder / name)


def open_labelled(path, names, count):
    listing = list_labelled(path)
    return read_listing(listing, preprocess_for(listing), names, count)


def labels_of(path, names=PETS, count=4):
    data = open_labelled(path, names, count)
    return dict(zip(data.names, data.labels, strict=True))


@pytest.mark.parametrize("named", [True, False])
def test_imagenet_folders(tmp_path, named):
    folders = {
        "n01440764": 0,
        "n03888257_parachute": 701,
        "954": 954,
        "Golden_Retriever": 207,
        "tinca-tinca": 0,
        "cardigan": 474,
        "tabby, tabby cat": 281,
        "003.goldfish": 1,
    }
    save(tmp_path, *(f"{name}/a.png" for name in folders), ".cache/a.png", "__MACOSX/a.png")
    names = list(imagenet_classes(1000).values()) if named else None
    assert labels_of(tmp_path, names, 1000) == {f"{k}/a.png": v for k, v in folders.items()}


def test_wordnet_ids_follow_the_models_own_order(tmp_path):
    save(tmp_path, "n01440764/a.png")
    assert labels_of(tmp_path, ["parachute", "tench"], 2) == {"n01440764/a.png": 1}
    shifted = ["background", *imagenet_classes(1000).values()]
    assert labels_of(tmp_path, shifted, 1001) == {"n01440764/a.png": 1}


def test_numbers_that_are_class_names(tmp_path):
    save(tmp_path, "1/a.png", "2/a.png")
    assert labels_of(tmp_path, ["1", "2", "3"], 3) == {"1/a.png": 0, "2/a.png": 1}


def test_a_nameless_model_gets_image_folders_order(tmp_path):
    save(tmp_path, "b/1.png", "Z/1.png", "a/deep/2.png", "a b/1.png")
    expected = {path[len(str(tmp_path)) + 1 :]: y for path, y in ImageFolder(tmp_path).samples}
    assert labels_of(tmp_path, None, 4) == expected


@pytest.mark.parametrize(
    ("folders", "names", "count", "message"),
    [
        (["crane"], None, 1000, "134 or 517"),
        (["cat", "dogs"], PETS, 4, "did you mean 'dog'"),
        (["1", "4"], PETS, 4, "count from 1"),
        (["a", "b"], None, 3, "needs 3 folders"),
        (["train/a", "val/a"], None, 2, "holds splits"),
        (["."], None, 2, "no labelled pictures"),
    ],
)
def test_folders_that_do_not_fit(tmp_path, folders, names, count, message):
    save(tmp_path, *(f"{name}/a.png" for name in folders))
    with pytest.raises(PatchwashError, match=message):
        labels_of(tmp_path, names, count)


def test_any_prefix_is_the_same_fair_sample(tmp_path):
    save(tmp_path, *(f"{label}/{index}.png" for label in range(4) for index in range(30)))
    whole, part = (open_labelled(tmp_path, None, 4).first(limit) for limit in (None, 20))
    assert part.names == whole.names[:20]
    assert set(part.labels) == {0, 1, 2, 3}
    for name, (image, label) in zip(part.names, part, strict=True):
        assert image.shape == (3, 4, 6)
        assert round(image[0, 0, 0].item() * 255) == label * 30 + int(name[2:-4])


def test_mixed_sizes_get_imagenets_rule(tmp_path):
    save(tmp_path, "0/a.png")
    save(tmp_path, "1/a.png", size=(9, 9))
    with pytest.warns(UserWarning, match="differ in size"):
        data = open_labelled(tmp_path, None, 2)
    assert {image.shape for image, _ in data} == {(3, 224, 224)}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.png,3\nsub/b.png,1\n",
        "a.png,3\nsub/b.png,1",
        "a.png,3.00E+00\nsub/b.png,1.000000000000000000e+00",
        "\ufeffLabel;File Name\r\n3.0;a.png\r\n;\r\n1,0;sub\\b.png\r\n",
        "sep=;\nMy photos, May;;\n\n;file;class\n;a.png;3\n;./sub/b.png;1\nMade by me\n",
        "image\tcategory\na.png\tFish\nsub/b.png\tsea lion, seal\n",
        'foto,klasse\n"a.png", "fish"\nb.png,Sea_Lion\n',
        ",path,label,class_name\n0,a.png,3,x\n1,C:\\me\\sub\\B.PNG,1,y\n",
        "ImageId,TargetClass,TrueLabel\na,0,3\nb,0,1\n",
        "file,label\na.png,3\nfile,label\nsub/b.png,1\na.png,fish\n",
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    save(tmp_path, "a.png", "sub/b.png")
    (tmp_path / "Labels.CSV").write_bytes(text.encode())
    assert labels_of(tmp_path) == {"a.png": 3, "sub/b.png": 1}
    assert labels_of(tmp_path / "Labels.CSV") == labels_of(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_a_table_saved_as_unicode_text(tmp_path, encoding):
    save(tmp_path, "é.png", "b.png")
    text = "\ufefffile\tlabel\r\né.png\t3\r\nb.png\t1\r\n"
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    assert labels_of(tmp_path) == {"é.png": 3, "b.png": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.png,1\n\nc.png,1", "line 4: there is no picture 'c.png'"),
        ("z/b.png,1", "no picture 'z/b.png'"),
        ("b.png,1", "could be x/b.png or y/b.png"),
        ("a.png,1\n./a.png,2", "line 2: a.png has label '2' here but '1' at .*line 1"),
        ("a.png,1\nx/b.png,", "line 2: 'x/b.png' has no label"),
        ("a.png,1\n,2", "line 2: the file name is blank"),
        ("a.png,1.5", "line 1: label '1.5' is not"),
        ("a.png,1,000", "cannot tell which column"),
        ("a.png;1,000", "label '1,000' is not"),
        ("a.png,-1", "unlabelled"),
        ("a.png,954", "classes 0..3: the model may be for another"),
        ("a.png,1,2", "cannot tell which column"),
        ("file,label\na.png,1,2", "line 2: '2' is under no heading"),
        ("file,label\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_tables_that_cannot_be_trusted(tmp_path, text, message):
    save(tmp_path, "a.png", "x/b.png", "y/b.png")
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(PatchwashError, match=message):
        labels_of(tmp_path)


def write_idx(path, array):
    content = struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_idx(tmp_path, ending):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 5, 7), np.uint8)
    for split, count in (("train", 9), ("t10k", 4)):
        write_idx(tmp_path / f"{split}-images-idx3-ubyte{ending}", pixels[:count])
        write_idx(tmp_path / f"{split}-labels-idx1-ubyte{ending}", np.arange(count, dtype=np.uint8))
    assert len(open_labelled(tmp_path, None, 10)) == 4
    train = open_labelled(tmp_path / f"train-images-idx3-ubyte{ending}", None, 10)
    assert sorted(train.labels) == list(range(9))
    for image, label in train:
        assert torch.equal(image, torch.from_numpy(pixels[label])[None] / 255)

    images = tmp_path / f"t10k-images-idx3-ubyte{ending}"
    images.write_bytes(images.read_bytes()[:-20])
    with pytest.raises(PatchwashError, match=r"incomplete|cannot read"):
        open_labelled(tmp_path, None, 10)
    write_idx(images, pixels)
    with pytest.raises(PatchwashError, match="different splits"):
        open_labelled(tmp_path, None, 10)
    images.unlink()
    with pytest.raises(PatchwashError, match="no t10k-images file"):
        open_labelled(tmp_path, None, 10)
