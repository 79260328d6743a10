import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from patchwash.audit.demo_files import is_marked, save_marked


@pytest.fixture
def ours(tmp_path):
    save_marked(Image.radial_gradient("L").convert("RGB"), tmp_path / "demo.png")
    assert is_marked(tmp_path / "demo.png")
    return tmp_path / "demo.png"


def test_an_edited_picture_is_the_users_even_if_it_keeps_the_text(ours):
    picture, text = Image.open(ours), PngInfo()
    for key, value in picture.text.items():
        text.add_text(key, value)
    picture.putpixel((3, 3), (1, 2, 3))
    picture.save(ours, pnginfo=text)
    assert Image.open(ours).text and not is_marked(ours)


def test_nothing_else_counts_as_the_demos(ours, tmp_path):
    Image.open(ours).save(tmp_path / "plain.png")
    Image.open(ours).save(tmp_path / "jpeg.png", "JPEG")
    (tmp_path / "cut.png").write_bytes(ours.read_bytes()[:300])
    (tmp_path / "empty.png").touch()
    (tmp_path / "folder.png").mkdir()
    (tmp_path / "link.png").symlink_to(ours)
    for name in ("plain", "jpeg", "cut", "empty", "folder", "link", "missing"):
        assert not is_marked(tmp_path / f"{name}.png"), name
