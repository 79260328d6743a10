import copy
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.linalg import subspace_angles
from torch import nn
from torch.distributions import Normal, kl_divergence

import patchwash as pw
from patchwash.train import PerClassVae, Vae, elbo_loss, load_vae, manifold_angles

SHAPE = 1, 6, 6


def stripes(count, seed):
    """Rows, columns or a checkerboard, at any contrast of either sign: all classes' means agree."""
    generator = torch.Generator().manual_seed(seed)
    rows = (torch.arange(6) % 2 - 0.5)[:, None].expand(6, 6)
    labels = torch.arange(count) % 3
    patterns = torch.stack([rows, rows.T, 2 * rows * rows.T])[labels, None]
    sign = torch.randint(2, (count, 1, 1, 1), generator=generator) * 2 - 1
    contrast = sign * (0.4 + 0.5 * torch.rand(sign.shape, generator=generator))
    noise = 0.04 * torch.rand(patterns.shape, generator=generator)
    return 0.48 + contrast * patterns + noise, labels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    torch.manual_seed(0)
    model = PerClassVae(SHAPE, 3, latent=2, hidden=16)
    path = tmp_path_factory.mktemp("vae") / "classes.safetensors"
    pw.train.fit(model, stripes(300, 0), elbo_loss, epochs=20, batch_size=30, output=path)
    return model.eval(), path


def test_the_loss_is_the_negative_bound_of_torch_distributions(monkeypatch):
    model, images = PerClassVae(SHAPE, 4, latent=3), torch.rand(7, *SHAPE)
    monkeypatch.setattr(torch, "randn", lambda shape: torch.full(shape, 0.7))
    labels, expected = torch.tensor([3, 0, 3, 3, 1, 0, 3]), []
    for image, label in zip(images, labels, strict=True):
        pixels = image.view(1, 1, -1).expand(4, 1, -1)
        mean, log_variance = model.posterior(pixels)
        posterior = Normal(mean, log_variance.exp().sqrt())
        drawn = Normal(model.draw(mean + 0.7 * posterior.stddev), model.noise)
        divergence = kl_divergence(posterior, Normal(0, 1))[label].sum()
        expected.append(divergence - drawn.log_prob(pixels)[label].sum())
    torch.testing.assert_close(elbo_loss(model, images, labels), torch.stack(expected).mean())


def test_a_vae_learns_in_a_loop_of_ones_own_and_comes_back_from_its_file(tmp_path):
    vae, (images, _) = Vae(SHAPE, latent=4, hidden=32), stripes(60, 0)
    optimizer = torch.optim.Adam(vae.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        elbo_loss(vae, images).backward()
        optimizer.step()
    fresh = stripes(30, 1)[0]
    assert (vae(fresh) - fresh).square().mean() < 0.02 * fresh.var()
    pw.train.save_classifier(vae, path := tmp_path / "vae.safetensors")
    assert torch.equal(load_vae(path)(fresh), vae(fresh))
    with pytest.raises(pw.PatchwashError, match="--per-class"):
        pw.load_classifier(path)


def test_per_class_vaes_separate_classes_with_equal_means(trained):
    (model, path), (images, labels) = trained, stripes(90, 1)
    assert torch.equal(model(images).argmax(1), labels)
    assert torch.equal(pw.load_classifier(path)(images), model(images))
    with pytest.raises(pw.PatchwashError, match="without --per-class"):
        load_vae(path)


def test_logits_are_the_best_bounds_on_a_fine_grid(trained):
    model, images = trained[0], stripes(6, 2)[0]
    grid = torch.cartesian_prod(*[torch.linspace(-4, 4, 161)] * 2)
    with torch.no_grad():
        errors = torch.cdist(images.flatten(1), model.draw(grid.expand(3, -1, -1))).square()
        least = (errors + model.noise**2 * grid.square().sum(1)).amin(2).T
        torch.testing.assert_close(model(images), -least * 200 / 36, atol=0.03, rtol=0)


def test_the_gradient_matches_finite_differences_through_the_search(trained):
    model, images = copy.deepcopy(trained[0]).double(), stripes(3, 3)[0].double()
    images.requires_grad_()
    assert torch.autograd.gradcheck(model, images, atol=0.03, eps=1e-4)  # 1% of an entry
    model.steps = 20
    assert torch.autograd.gradcheck(model, images, atol=1e-4, eps=1e-4, fast_mode=True)


def test_an_answer_depends_on_neither_the_batch_nor_the_mode(trained):
    model, images = trained[0], stripes(400, 4)[0]
    expected = model(images).detach()
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            assert torch.equal(model(images.clone()), expected)
    alone = torch.cat([model(image[None]) for image in images[-8:]])
    torch.testing.assert_close(alone, expected[-8:], atol=1e-3, rtol=0)
    assert model(images[:0]).shape == (0, 3)


def test_gradients_find_smaller_changes_than_a_search_by_labels(trained):
    model, (images, labels) = trained[0], stripes(6, 5)
    white = pw.attacks.fmn(model, images, labels, steps=40)
    black = pw.attacks.boundary(model, images, labels, queries=200)
    assert white.success.all()
    assert (white.distance <= 1.02 * black.distance).all()


def test_the_search_is_never_certified_as_if_it_were_constant(trained):
    with pytest.raises(pw.PatchwashError, match="cannot follow a search"):
        pw.certify.ibp(trained[0], *stripes(3, 6), eps=0.01)


class Flat(nn.Module):
    """Its manifold is the span of the rows."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(rows)

    def encode(self, images):
        return images.flatten(1) @ self.rows.T, "a variance"

    def decode(self, latents):
        return (latents @ self.rows).view(-1, *SHAPE)


def test_angles_to_a_plane_are_those_it_was_built_with():
    axes = torch.linalg.qr(torch.randn(36, 36)).Q
    # Skewed rows, one of them redundant and one all but switched off.
    vae = Flat(torch.stack([axes[0], 3 * axes[0] + axes[1], axes[1], 1e-4 * axes[2]]))
    degrees = torch.tensor([0, 0.1, 30, 60, 89.9, 90])
    radians = degrees.deg2rad()[:, None]
    changes = radians.cos() * (axes[0] - axes[1]) / math.sqrt(2) + radians.sin() * axes[2]
    changes = changes.view(-1, *SHAPE)
    with torch.inference_mode():
        angles = manifold_angles(
            vae, torch.rand(6, *SHAPE), torch.stack([changes, -1e-20 * changes, 0 * changes])
        )
    torch.testing.assert_close(angles[:2], degrees.expand(2, -1), atol=0.01, rtol=0)
    assert angles[2].isnan().all()


def test_angles_to_a_curved_manifold_agree_with_scipy():
    vae, images = Vae(SHAPE, latent=5).double(), torch.rand(4, *SHAPE).double()
    changes = torch.randn_like(images)
    angles = manifold_angles(vae, images, changes)
    for latent, change, angle in zip(vae.encode(images), changes, angles, strict=True):
        ahead, behind = (vae.decode(latent + step * torch.eye(5)) for step in (1e-4, -1e-4))
        tangents = (ahead - behind).flatten(1).T.detach()
        expected = subspace_angles(tangents.numpy(), change.view(-1, 1).numpy())
        assert angle.item() == pytest.approx(math.degrees(expected[0]), abs=1e-3)


IMAGES = torch.zeros(2, *SHAPE)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Vae((3, 64, 65)), "at most 4096 pixels"),
        (lambda: Vae((28, 28)), "shape must be"),
        (lambda: Vae(SHAPE, latent=65), "at most 64"),
        (lambda: PerClassVae((3, 32, 32), 1000), "at most 130 classes"),
        (lambda: Vae((1, 4, 9))(IMAGES), "N x 1 x 4 x 9"),
        (lambda: elbo_loss(nn.Flatten(), IMAGES), "not Flatten"),
        (lambda: elbo_loss(PerClassVae(SHAPE, 2), IMAGES), "class number"),
        (lambda: elbo_loss(PerClassVae(SHAPE, 2), IMAGES, torch.tensor([0, 2])), r"0\.\.1"),
        (lambda: manifold_angles(nn.Flatten(), IMAGES, IMAGES), "encode and decode"),
        (lambda: manifold_angles(Vae(SHAPE), IMAGES, IMAGES[0]), "changes must"),
        (lambda: manifold_angles(Flat(torch.zeros(2, 36)), IMAGES, IMAGES), "no tangent"),
        (lambda: load_vae("missing.safetensors"), "no such file"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(pw.PatchwashError, match=cause):
        call()


def test_the_command_writes_a_vae_or_a_classifier(cli, tmp_path):
    for index, (image, label) in enumerate(zip(*stripes(48, 0), strict=True)):
        (folder := tmp_path / "data" / "abc"[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[0].numpy() * 255)).save(folder / f"{index}.png")
    command = "train", "vae", "--data", tmp_path / "data", "--epochs", 4, "-o"
    one, each = tmp_path / "one.safetensors", tmp_path / "each.safetensors"
    assert cli(*command, one, "--latent", 3).status == 0
    assert cli(*command, each, "--per-class").status == 0
    images, labels = stripes(30, 1)
    changes = torch.stack([images - 0.5, torch.randn_like(images)])
    contrast, noise = manifold_angles(load_vae(one), images, changes).mean(1)
    assert contrast < noise - 20
    model = pw.load_classifier(each)
    assert model.class_names == ["a", "b", "c"]
    assert torch.equal(model(images).argmax(1), labels)
