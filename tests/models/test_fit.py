import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor
from torchvision.utils import save_image

from patchwash import PatchwashError, load_classifier
from patchwash.data.preprocess import Preprocess
from patchwash.models.classifier import Classifier
from patchwash.models.fit import class_names_of, load_data_for


class Nearest(nn.Module):
    def __init__(self, templates):
        super().__init__()
        self.register_buffer("templates", templates.flatten(1))

    def forward(self, images):
        return -(images.flatten(1)[:, None] - self.templates).square().sum(2)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def problem(classes=10, count=100, channels=3):
    """A model that is always right, its images and their labels."""
    torch.manual_seed(0)
    templates = torch.rand(classes, channels, 4, 4)
    labels = torch.arange(count) % classes
    return Nearest(templates), templates[labels], labels


def write_folders(folder, images, names):
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        (folder / str(name)).mkdir(exist_ok=True)
        save_image(image, folder / str(name) / f"{index}.png")


def test_tensors_and_datasets_agree_and_leave_the_model_alone():
    model, images, labels = problem()
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), model).double()
    state = torch.get_rng_state()
    pair = load_data_for(model, (images, labels), 7)
    assert pair.names == load_data_for(model, TensorDataset(images, labels)).names[:7]
    assert load_data_for(model, pair).names == pair.names
    for name, (image, label) in zip(pair.names, pair, strict=True):
        assert torch.equal(image, images[int(name)])
        assert label == labels[int(name)]
    assert model.training
    assert model[0].num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


def test_a_classifier_inside_a_pipeline_describes_the_data(tmp_path):
    net, images, labels = problem(3, 9)
    names = ["z", "y", "x"]
    write_folders(tmp_path, images.repeat_interleave(2, 2), [names[label] for label in labels])
    preprocess = Preprocess((4, 4), fit="squash", interpolation="nearest")
    model = nn.Sequential(nn.Identity(), Classifier(net, preprocess=preprocess, class_names=names))
    data = load_data_for(model, tmp_path)
    assert class_names_of(model) == names
    assert [names[label] for label in data.labels] == [name[0] for name in data.names]
    assert data[0][0].shape == (3, 4, 4)


def test_a_grey_model_gets_grey_files(tmp_path):
    model, images, labels = problem(3, 9, channels=1)
    write_folders(tmp_path, images, labels.tolist())
    assert load_data_for(model, str(tmp_path))[0][0].shape == (1, 4, 4)


def test_image_folder(tmp_path):
    model, images, labels = problem(3, 9)
    write_folders(tmp_path, images, labels.tolist())
    folder = ImageFolder(tmp_path, ToTensor())
    data = load_data_for(model, folder)
    assert data.labels == [folder[int(name)][1] for name in data.names]
    with pytest.raises(PatchwashError, match="ToTensor"):
        load_data_for(model, ImageFolder(tmp_path))


@pytest.mark.parametrize(
    ("classes", "count", "right", "stops"),
    [
        (1000, 3, 0, False),
        (1000, 20, 0, True),
        (1000, 100, 2, True),
        (1000, 100, 25, False),
        (10, 100, 10, True),
        (2, 3, 0, False),
        (2, 20, 0, True),
        (2, 64, 32, True),
        (2, 300, 150, True),
        (2, 300, 195, False),
    ],
)
def test_near_chance_needs_evidence(classes, count, right, stops):
    model, images, labels = problem(classes, count)
    labels[right:] = (labels[right:] + classes // 2) % classes
    if stops:
        with pytest.raises(PatchwashError, match="near chance"):
            load_data_for(model, (images, labels))
    assert len(load_data_for(model, (images, labels), check_accuracy=not stops)) == count


@pytest.mark.parametrize(
    ("relabel", "cause"),
    [
        (lambda y: y + 1, "off by one.*subtract 1"),
        (lambda y: 7 - y, "order its classes differently"),
    ],
)
def test_wrong_labels_are_diagnosed(relabel, cause):
    model, images, labels = problem()
    with pytest.raises(PatchwashError, match=cause):
        load_data_for(model, (images[labels < 8], relabel(labels[labels < 8])), limit=2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: 1 - x, "inverted"),
        (lambda x: x.flip(1), "BGR"),
        (lambda x: x * 255, r"0\.\.255"),
        (lambda x: x.mT, "transposed"),
    ],
)
def test_wrong_input_is_diagnosed(change, cause):
    torch.manual_seed(0)
    images = torch.rand(100, 3, 8, 8).triu(1)
    images[:, 1] = 0.5  # or BGR would still be right by its green
    with pytest.raises(PatchwashError, match=cause):
        load_data_for(Nearest(change(images)), (images, torch.arange(100)))


def test_missing_normalisation_is_diagnosed():
    images = torch.linspace(0, 1, 100).view(-1, 1, 1, 1)
    with pytest.raises(PatchwashError, match="expect normalised"):
        load_data_for(Nearest((images - 0.1307) / 0.3081), (images, torch.arange(100)))


def test_a_bare_network_without_its_normalisation_is_noticed(shared_data):
    with pytest.warns(UserWarning, match="once they are normalised"):
        net = load_classifier("timm/resnet18.tv_in1k").net
        load_data_for(net, shared_data / "photos-eval")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(5, 2), "fails on images of 2 x 3 x 4 x 4.*RuntimeError"),
        (nn.Identity(), "must return N x classes"),
        (Function(lambda x: (x, x)), "not tuple"),
        (Function(lambda x: x.flatten(1)[:, :1]), "one output"),
        (Function(lambda x: x.flatten(1) * torch.nan), "NaN"),
        (Function(lambda x: x.flatten(1)[:, :10] * 0), "answers class 0"),
        (Classifier(nn.Flatten(), class_names=["a"]), "48 outputs but 1 class_names"),
    ],
)
def test_unfit_models(model, message):
    with pytest.raises(PatchwashError, match=message):
        load_data_for(model, problem()[1:])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x * 255, y), "divide by 255"),
        (lambda x, y: TensorDataset(x * 255, y), "divide by 255"),
        (lambda x, y: (x, y[1:]), "100 images, but labels"),
        (lambda x, y: (x, y + 1), "count from 1"),
        (lambda x, y: (x, y + 0.5), "one class index"),
        (lambda x, y: (x, nn.functional.one_hot(y)), "one class index"),
        (lambda x, y: (x[:0], y[:0]), "no images"),
        (lambda x, y: [(x[0], 0), (x[1, :, :2], 1)], "one size"),
        (lambda x, y: DataLoader(TensorDataset(x, y)), "not DataLoader"),
        (lambda x, y: "absent", "does not exist"),
    ],
)
def test_unfit_data(spoil, message):
    model, images, labels = problem()
    with pytest.raises(PatchwashError, match=message):
        load_data_for(model, spoil(images, labels))


def test_real_photos(shared_data):
    model = load_classifier("timm/resnet18.tv_in1k")
    data = load_data_for(model, shared_data / "photos-eval", 16)
    images, labels = next(iter(DataLoader(data, 16)))
    with torch.no_grad():
        assert (model(images).argmax(1) == labels).sum() >= 10
