import random

import pytest
import torch
from PIL import Image
from skimage import data

import patchwash as pw
from patchwash.clean.learned import KIND, LearnedLocator
from patchwash.clean.locator_net import LocatorNet
from patchwash.clean.weights_file import SHIPPED, load_weights
from patchwash.train import evaders
from patchwash.train.evaders import Evaders
from patchwash.train.photos import Photos, to_tensor
from patchwash.train.rounds import Rounds
from patchwash.train.scenes import Scenes
from patchwash.train.stickers import CANVAS, Backgrounds, Stickers
from patchwash.train.winners import Winners

CPU = torch.device("cpu")


class Greenness(torch.nn.Module):
    def forward(self, images):
        green = (images[:, 1] - images[:, ::2].amax(1)).clamp_min(-0.02).mean((1, 2))
        return torch.stack([500 * green + 20, torch.ones_like(green)], 1)


@pytest.fixture
def scenes(tmp_path):
    torch.manual_seed(0)
    Image.fromarray(data.camera()).convert("RGB").save(tmp_path / "photo.png")
    return Scenes(Photos([tmp_path / "photo.png"], 256), [([Image.new("RGB", (9, 9), "green")], 1)])


def locator_that_says(logit):
    net = load_weights(LocatorNet, SHIPPED / "locator.safetensors", KIND)[0]
    for head in (net.head, net.near_head):
        torch.nn.init.constant_(head.bias, logit)
    return net


@pytest.mark.parametrize(("logit", "any_win"), [(-1000, True), (1000, False)])
def test_only_patches_that_are_hidden_and_loud_win(scenes, monkeypatch, logit, any_win):
    monkeypatch.setattr(evaders, "_PATIENCE", (15, 15))
    monkeypatch.setattr(evaders, "_VIEWS", 1)
    rng, net = random.Random(0), locator_that_says(logit)
    attackers = Evaders(Greenness(), scenes, 4, rng, CPU)
    rounds = Rounds(attackers, 10, 0.75)
    lessons = [rounds.play(net, step, 2, rng) for step in range(20)]
    assert not any(lessons[:19]) and bool(lessons[19]) == any_win
    assert [each.winners for each in attackers.history] == [0, len(attackers.winners)]
    assert bool(attackers.history[1].potency) == any_win
    for colours in attackers.winners.kept.colours[: len(attackers.winners)] / 255:
        assert Greenness()(colours[None])[0, 0] > 2 * attackers.usual_top


def test_loudness_does_not_depend_on_a_shift_of_the_logits(scenes):
    tops = []
    for model in (Greenness(), torch.nn.Sequential(Greenness(), torch.nn.LogSoftmax(1))):
        torch.manual_seed(0)
        tops.append(float(Evaders(model, scenes, 1, random.Random(0), CPU).usual_top))
    assert tops[0] > 0 and tops[1] == pytest.approx(tops[0])


def test_a_sticker_lands_whole_and_inside_its_mask(scenes):
    colours = torch.rand(2, 3, CANVAS, CANVAS)
    stickers = Stickers(colours, torch.tensor([50.0, 40]), torch.zeros(2))
    images, masks = stickers.pasted_on(torch.zeros(4, 3, 128, 128), bilinear=False)
    for row, (image, mask) in enumerate(zip(images, masks.bool(), strict=True)):
        rim = (5, 10)[row % 2]
        assert image[:, mask[0]].equal(colours[row % 2, :, rim:-rim, rim:-rim].flatten(1))
        assert not image[:, ~mask[0]].any()


def test_a_large_picture_is_shrunk_to_a_sticker_whole():
    picture = Image.new("RGB", (96, 96))
    picture.paste("white", (48, 48, 96, 96))
    stickers = Stickers.of([picture, picture.resize((41, 41))], CPU)
    assert stickers.sides.tolist() == [CANVAS, 40] and stickers.colours[0].mean() == 0.25


def test_past_their_capacity_the_oldest_winners_are_forgotten(scenes):
    winners = Winners(Backgrounds(scenes, 1, random.Random(0), CPU), 4)
    for sides in torch.arange(40.0, 52, 2).split(3):
        winners.add(Stickers(torch.rand(3, 3, CANVAS, CANVAS), sides, sides))
    assert set(winners.pick(400).sides.tolist()) == {44, 46, 48, 50}


def test_a_winner_is_learned_a_little_deeper_in_hiding(scenes):
    winners = Winners(Backgrounds(scenes, 2, random.Random(0), CPU), 4)
    cat = to_tensor([Image.fromarray(data.chelsea()).resize((CANVAS, CANVAS))])
    winners.add(Stickers(cat, torch.tensor([50.0]), torch.zeros(1)))
    blind, seeing = LearnedLocator(locator_that_says(0), 0), pw.Cleaner().locator
    torch.nn.init.zeros_(blind.net.stem[0].weight)  # without a gradient nothing is nudged
    made = []
    for locator in (blind, seeing):
        torch.manual_seed(1)
        made.append(winners.scenes(6, locator, random.Random(1)))
    (plain, masks), (nudged, _) = made
    assert (plain == nudged)[(masks == 0).expand_as(plain)].all()
    assert (seeing.score(nudged) * masks).sum() < (seeing.score(plain) * masks).sum()
