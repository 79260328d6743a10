import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

import patchwash as pw
from patchwash.audit.demo import PATCH
from patchwash.clean.steady import SteadyMask


def frame(left=None):
    pixels = data.coffee()[:200, :320].copy()
    if left is not None:
        pixels[60:110, left : left + 50] = np.array(Image.open(PATCH))
    return pixels


def test_each_frame_tells_what_was_found_and_inputs_stay_as_they_were():
    frames = [frame(), frame(100)]
    plain, patched = pw.Cleaner().stream(frames)
    assert not plain.regions and np.array_equal(plain.image, frames[0])
    (region,) = patched.regions
    assert region == pytest.approx((100, 60, 150, 110), abs=6)
    assert np.array_equal(
        (patched.image != frames[1]).any(2) & (patched.mask == 0), patched.mask * 0
    )
    assert np.array_equal(frames[1], frame(100))


def test_an_endless_camera_is_served_frame_by_frame():
    taken = []
    camera = (taken.append(number) or frame() for number in itertools.count())
    next(pw.Cleaner().stream(camera))
    assert taken == [0]


@pytest.mark.parametrize(
    "convert",
    [
        Image.fromarray,
        lambda x: Image.fromarray(x).convert("RGBA"),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.astype(np.float32) / 255,
        lambda x: x[..., ::-1],
        lambda x: x[..., 1],
        lambda x: Image.fromarray(x[..., 1].astype(np.float32) / 255),
    ],
)
def test_frames_come_back_in_their_own_form(convert):
    given = convert(frame(100))
    for cleaned in pw.Cleaner("tvr").stream([given, given]):
        assert cleaned.regions and type(cleaned.image) is type(given)
        before, after = np.asarray(given), np.asarray(cleaned.image)
        assert (after.shape, after.dtype) == (before.shape, before.dtype)
        assert np.array_equal(after[cleaned.mask == 0], before[cleaned.mask == 0])


@pytest.mark.parametrize(
    "bad", [None, torch.zeros(3, 8, 8), np.zeros((3, 8, 8)), np.full((8, 8), 9.0)]
)
def test_other_frames_are_refused(bad):
    with pytest.raises(pw.PatchwashError):
        next(pw.Cleaner("tvr").stream([bad]))


def test_one_frame_is_not_taken_for_a_sequence_of_rows():
    with pytest.raises(pw.PatchwashError, match="for one, pass"):
        next(pw.Cleaner("tvr").stream(frame()))


def held(sightings, moves=False):
    steady, result = SteadyMask(), []
    for number, seen in enumerate(sightings):
        picture = torch.full((1, 3, 16, 16), 0.9 if moves and not seen else 0.1 + number / 1000)
        result.append(bool(steady(picture, torch.full((1, 1, 16, 16), bool(seen))).all()))
    return result


def test_a_flickering_sighting_gives_a_steady_mask():
    assert all(held([1, 0, 1, 0, 0, 1, 1, 1, 0, 0, 0, 0, 0, 1]))


def test_the_hold_ends():
    assert sum(held([1] + [0] * 20)) == 1 + 3
    assert sum(held([1] * 9 + [0] * 20)) == 9 + 12
    assert sum(held([1] * 9 + [0] * 20, moves=True)) == 9 + 2


def test_a_moving_patch_leaves_no_long_trail():
    *_, last = pw.Cleaner().stream(frame(left) for left in range(20, 200, 10))
    assert last.mask[60:110, 190:240].mean() > 0.9 * 255
    assert last.share < 2 * 50 * 50 / (200 * 320)


def test_the_camera_may_change_size():
    _, second = pw.Cleaner().stream([frame(100), frame()[:100]])
    assert not second.regions
