"""Seeded inputs of odd sizes, made from scikit-image's pictures, and the models that see them."""

import inspect
import random
from functools import cache, wraps

import av
import numpy as np
import torch
from common import MODELS, with_grain
from PIL import Image
from skimage import data as samples
from torchvision.transforms.functional import to_tensor

import patchwash as pw
from patchwash.audit.demo import PATCH
from patchwash.images import to_picture
from patchwash.scene.figure import Figure
from timed.job import SETTING, command, fresh
from timed.processes import FORK

RESNET = MODELS["ResNet-18"]
PHOTO = 331, 251  #: width and height
GLYPH = 30
SHAPE = 1, GLYPH, GLYPH  #: of the small nets' images
_SAMPLES = "astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry"


def stored(ending=""):
    """`write(path, *arguments)` becomes `path(*arguments)`, written once, by another process."""

    def decorate(write):
        def write_whole(path, arguments):
            torch.set_num_threads(1)  # a fork has no pool of threads
            SETTING.device = "cpu"
            write(partial := path.with_name(f"partial-{path.name}"), *arguments)
            partial.rename(path)

        @wraps(write)
        def path_of(*arguments):
            (bound := inspect.signature(write).bind(None, *arguments)).apply_defaults()
            path = SETTING.inputs / ("-".join(map(str, (write.__name__, *bound.args[1:]))) + ending)
            if not path.exists():
                writer = FORK.Process(target=write_whole, args=(path, arguments))
                writer.start()
                writer.join()
            return path

        return path_of

    return decorate


@cache
def _sample(name):
    return Image.fromarray(getattr(samples, name)())


def picture(number, size=PHOTO, patched=False):
    rng, whole = random.Random(number), _sample(_SAMPLES[number % len(_SAMPLES)])
    corners = [rng.uniform(0, 0.2) * side for side in whole.size]
    box = *corners, *(rng.uniform(0.8, 1) * side for side in whole.size)
    image = whole.resize(size, Image.BILINEAR, box)
    if patched:
        side = min(size) // 5
        patch = Image.open(PATCH).convert("RGB").resize((side, side), Image.NEAREST)
        image.paste(patch, [rng.randrange(length - side) for length in size])
    return image


def pictures(count, size=PHOTO, patched=False):
    made = [to_tensor(picture(number, size, patched)) for number in range(count)]
    return torch.stack(made).to(SETTING.device)


def frames(count):
    """A camera of 640 x 360 that pans to and fro across a scene with a patch in its middle."""
    scene = picture(0, (840, 360))
    scene.paste(Image.open(PATCH).convert("RGB").resize((72, 72), Image.NEAREST), (380, 150))
    pixels = np.array(scene)
    return (pixels[:, abs(number % 400 - 200) :][:, :640].copy() for number in range(count))


@stored()
def jpegs(path, count, patched=False):
    path.mkdir()
    for number in range(count):
        picture(number, patched=patched).save(path / f"{number}.jpg", quality=90)


@stored(".jpg")
def large_jpeg(path, megapixels):
    height = round((megapixels * 1e6 / 1.37) ** 0.5) | 1
    with_grain(picture(1, (round(1.37 * height) | 1, height), True)).save(path, quality=90)


@stored(".mp4")
def video(path, seconds):
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 25, {"preset": "veryfast"}, width=640, height=360)
        for pixels in frames(round(25 * seconds)):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode(None))


def glyphs(count, seed=0):
    """Ten blocky signs over clutter. Some are so faint that an attack wins, and others hold."""
    signs = torch.rand(10, 1, 5, 5, generator=torch.Generator().manual_seed(0)).round()
    signs = torch.nn.functional.interpolate(signs, GLYPH, mode="bilinear")
    generator, labels = torch.Generator().manual_seed(seed + 1), torch.arange(count) % 10
    clutter = torch.rand(count, 1, 8, 8, generator=generator)
    clutter = torch.nn.functional.interpolate(clutter, GLYPH, mode="bilinear")
    contrast = 0.15 + 0.6 * torch.rand(count, 1, 1, 1, generator=generator)
    return clutter.lerp(signs[labels], contrast).to(SETTING.device), labels.to(SETTING.device)


@stored()
def glyph_files(path, count):
    for number, (image, label) in enumerate(zip(*glyphs(count), strict=True)):
        (path / str(int(label))).mkdir(parents=True, exist_ok=True)
        to_picture(image).save(path / str(int(label)) / f"{number}.png")


@stored(".safetensors")
def small_file(path, net="small-cnn", noisy=False):
    model = pw.train.new_classifier(glyph_files(100), net)
    model = pw.train.PixelDP(model) if noisy else model
    loss = pw.train.cross_entropy if noisy else pw.train.PgdLoss(0.1, 2)
    pw.train.fit(model, glyphs(4000, seed=1), loss, epochs=2)
    pw.train.save_classifier(model, path)


@cache
def small(net="small-cnn", noisy=False):
    return pw.load_classifier(small_file(net, noisy)).to(SETTING.device)


@cache
def resnet():
    return pw.load_classifier(RESNET).to(SETTING.device)


@torch.no_grad()
def photos(count, patched=False):
    """At 224 px, with ResNet-18's answers as their labels."""
    images = pictures(count, (224, 224), patched)
    return images, torch.cat([resnet()(part).argmax(1) for part in images.split(4)])


@stored()
@torch.no_grad()
def labelled_jpegs(path, count):
    path.mkdir()
    model, lines = pw.load_classifier(RESNET), ["file,label"]
    for number in range(count):
        picture(number).save(file := path / f"{number}.jpg", quality=90)
        image = model.preprocess(np.array(Image.open(file)))
        lines.append(f"{file.name},{int(model(image[None]).argmax())}")
    (path / "labels.csv").write_text("\n".join(lines))


@stored()
def people(path, count):
    """The built-in figure in front of photos, with YOLO text."""
    path.mkdir()
    (path / "classes.txt").write_text("person\n")
    scene, rng = pw.render.Scene(Figure().meshes(), cache_mb=0), random.Random(0)
    for number in range(count):
        view = scene.orbit(rng.uniform(0, 360), rng.uniform(0, 15), rng.uniform(3, 4), PHOTO[::-1])
        drawn = scene.render(view, background=to_tensor(picture(number)))
        to_picture(drawn.images[0].clamp(0, 1)).save(path / f"{number}.jpg", quality=90)
        low, high = drawn.boxes[0].view(2, 2) / torch.tensor(PHOTO)
        box = torch.cat([(low + high) / 2, high - low]).tolist()
        (path / f"{number}.txt").write_text(" ".join(map(str, [0, *box])))


@stored(".safetensors")
def detector_file(path):
    command("train detector", data=people(40), steps=80)(path)


@cache
def detector():
    return pw.load_detector(detector_file()).to(SETTING.device)


def _files(folder):
    return sorted(each for each in folder.rglob("*") if each.suffix in (".jpg", ".png"))


def opened(folder):
    return [to_tensor(Image.open(file)).to(SETTING.device) for file in _files(folder)]


def decode(folder, then=lambda image: None):
    """Plain work: Pillow reads every picture in it, once."""
    files = _files(folder)

    def run():
        for file in files:
            with Image.open(file) as image:
                image.load()
                then(image)

    return run


def recode_as_png(folder, size=(GLYPH, GLYPH)):
    return decode(folder, lambda image: image.resize(size).save(fresh(".png"), compress_level=1))
