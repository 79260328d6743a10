import copy

import pytest
import timm
import torch
from torch import nn

import patchwash as pw
from patchwash.guard.activity import watched


def bare(model, **options):
    return pw.Guard(model, cleaner=nn.Identity(), **options)


class Counting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model, 0

    def forward(self, images):
        self.seen += len(images)
        return self.model(images)


def test_clean_images_get_the_models_own_logits_in_three_passes(model, scenes):
    counting = Counting(model)
    verdict = bare(counting).examine(scenes[0])
    assert torch.equal(verdict.logits, model(scenes[0]))
    assert not verdict.region.any() and not verdict.distrust.any()
    assert counting.seen == 3 * len(scenes[0])


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.parametrize("hidden", [False, True])
def test_a_trigger_is_found_and_overruled_wherever_it_lies(model, scenes, hidden):
    _, labels, attacked, mask = scenes
    assert (model(attacked).argmax(1) == 2).all()
    guard = bare(torch.jit.trace(model, attacked) if hidden else model)
    assert torch.equal(guard(attacked).argmax(1), labels)
    located = guard.locate(attacked)
    assert ((located * mask).sum((1, 2, 3)) >= 0.9 * 14 * 14).all()
    assert (located.sum((1, 2, 3)) == 18 * 18).all()


def test_a_brighter_decoy_does_not_shield_the_trigger(model, scenes):
    clean = scenes[0][:1] * 0.2
    clean[..., 2:16, 2:16] = 1
    attacked = clean.clone()
    attacked[..., 40:54, 40:54] = torch.tensor([0.76, 0, 0.76]).view(3, 1, 1)
    model.first.weight.data[1] /= 4
    model.first.bias.data[1] /= 4
    loud = nn.Sequential(model, nn.Linear(3, 3, bias=False))
    loud[1].weight.data = torch.eye(3)
    loud.register_forward_hook(lambda m, x, z: torch.cat([z[:, :2], 16 * z[:, 2:] + 150], 1))
    activity = watched(loud, attacked, (64, 64))[1][0, 0]
    assert activity[8, 8] > activity[47, 47] and loud(attacked).argmax() == 2
    verdict = bare(loud).examine(attacked)
    assert verdict.region[0, 0, 47, 47] and verdict.logits.argmax() == 0


def test_the_cleaner_runs_first_and_what_it_painted_is_located(model, scenes):
    class Wiping(nn.Module):
        def forward(self, images):
            return images[:, :1].expand_as(images).where(images[:, 1:2] > 0, 0.3)

    _, labels, attacked, mask = scenes
    guard = pw.Guard(model, cleaner=Wiping())
    assert torch.equal(guard.examine(attacked).cleaned, mask)
    assert (guard.locate(attacked)[mask] == 1).all()
    assert torch.equal(pw.Guard(model)(attacked).argmax(1), labels)


def test_an_answer_does_not_depend_on_its_batch(model, scenes):
    images, guard = torch.cat([scenes[0][:2], scenes[2][:3]]), bare(model)
    alone = torch.cat([guard(image[None]) for image in images])
    torch.testing.assert_close(guard(images), alone, atol=1e-3, rtol=0)
    assert guard(images[:0]).shape == (0, 3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_modes_and_precisions(model, scenes, mode, dtype):
    with mode():
        logits = pw.Guard(model.to(dtype))(scenes[2][:2].to(dtype))
    assert logits.dtype == dtype and torch.equal(logits.argmax(1), scenes[1][:2])


def test_grey_and_wide_images(model, scenes):
    clean, labels, attacked, _ = scenes
    assert torch.equal(pw.Guard(model)(clean[:, :1]).argmax(1), labels)
    assert torch.equal(bare(model)(torch.cat([clean[..., :37], attacked], 3)).argmax(1), labels)


def test_the_model_is_left_as_it_was(scenes):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 62), nn.Flatten())
    before, images = copy.deepcopy(model.state_dict()), scenes[2][:2].clone().requires_grad_()
    bare(model)(images).sum().backward()
    assert images.grad.any() and model.training
    assert all(p.requires_grad and p.grad is None for p in model.parameters())
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())


def test_activity_is_each_layers_squared_input_over_its_mean():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 5, 1), nn.ReLU(), nn.Conv2d(5, 2, 1), nn.Flatten())
    images = torch.rand(2, 3, 6, 9)
    energy = net[:2](images).square().sum(1, True)
    expected = energy / energy.mean((2, 3), True)
    torch.testing.assert_close(watched(net, images, (6, 9))[1], expected)


def test_a_transformers_tokens_return_to_their_places():
    torch.manual_seed(0)
    vit = timm.models.VisionTransformer((32, 64), 8, embed_dim=16, depth=2, num_heads=2).eval()
    images = torch.full((1, 3, 32, 64), 0.5)
    marked = images.clone()
    marked[..., 8:16, 40:48] = torch.rand(3, 8, 8)
    with torch.no_grad():
        before, after = (watched(vit, each, (4, 8))[1] for each in (images, marked))
    assert divmod(int((after - before).abs().sum(1).argmax()), 8) == (1, 5)
    assert pw.Guard(vit)(marked).shape == (1, 1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: pw.Guard(print), "nn.Module"),
        (lambda model, x: pw.Guard(model, patch_size=0), "at least 1"),
        (lambda model, x: bare(model, patch_size=60)(x), "too small"),
        (lambda model, x: bare(model)(x * 255), "divide by 255"),
        (lambda model, x: bare(nn.Identity())(x), "N x classes"),
        (lambda model, x: pw.Guard(model, cleaner=nn.AvgPool2d(2))(x), "shape"),
    ],
)
def test_bad_input_is_refused(model, scenes, call, message):
    with pytest.raises(pw.PatchwashError, match=message):
        call(model, scenes[0])
