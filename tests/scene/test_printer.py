import pytest
import torch

from patchwash.errors import PatchwashError
from patchwash.scene.printer import PrinterMap

LEVELS = torch.tensor([0, 102, 255.0])
CHART = torch.cartesian_prod(LEVELS, LEVELS, LEVELS) / 255


def printer(colours, dim=-1):
    r, g, b = colours.unbind(dim)
    return torch.stack(
        [
            0.1 + 0.6 * r * r + 0.2 * g * b,
            0.7 * g + 0.2 * r * b,
            0.8 * b - 0.3 * r * g + 0.1 * g * g + 0.3 * (1 - b * b),
        ],
        dim,
    )


def test_recovers_a_quadratic_printer_and_its_gradient():
    colours = torch.rand(2, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    colours.requires_grad_()
    found, true = PrinterMap.fitted(CHART, printer(CHART))(colours), printer(colours, -3)
    torch.testing.assert_close(found, true)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), colours) for y in (found, true)))


def test_overshoot_is_clipped():
    contrast = PrinterMap.fitted(0.25 + CHART / 2, CHART)
    assert contrast(
        torch.tensor([0.0, 0.5, 1.0]).view(3, 1, 1)
    ).flatten().tolist() == pytest.approx([0, 0.5, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", lambda v: ",".join(map(str, v))),
        ("", lambda v: ";".join(str(n / 255).replace(".", ",") for n in v)),
        ("", lambda v: ",".join(map(str, v[:3] + [n / 255 for n in v[3:]]))),
        (
            "\ufeffChart\r\nname,R',G',B',R,G,B\r\n",
            lambda v: ",".join(map(str, ["a", *v[3:], *v[:3]])),
        ),
        ("", lambda v: f"{bytes(v[:3]).hex()}\t{bytes(v[3:]).hex()}"),
        ("Measured,Digital\n", lambda v: f"#{bytes(v[3:]).hex().upper()},#{bytes(v[:3]).hex()}"),
    ],
)
def test_tables_load_as_people_save_them(tmp_path, header, row):
    pairs = (255 * torch.cat([CHART, printer(CHART)], 1)).round().double()
    text = header + "\n".join(map(row, pairs.int().tolist()))
    (tmp_path / "p.csv").write_text(text, encoding="utf-8")
    expected = PrinterMap.fitted(*(pairs / 255).split(3, 1))
    torch.testing.assert_close(PrinterMap.load(tmp_path / "p.csv").weights, expected.weights)


@pytest.mark.parametrize(
    ("digital", "cause"),
    [
        (CHART[:9], "at least 10"),
        (torch.linspace(0, 1, 30)[:, None].expand(-1, 3), "too much alike"),
        (CHART.round(), "too much alike"),
        (CHART * 255, "divide"),
        (CHART / 0, r"\[0, 1\]"),
        (CHART.T, "K x 3"),
    ],
)
def test_useless_pairs_name_the_cause(digital, cause):
    with pytest.raises(PatchwashError, match=cause):
        PrinterMap.fitted(digital, digital)


@pytest.mark.parametrize("stray", [1.2, 300, -0.1])
def test_a_stray_value_names_its_line(tmp_path, stray):
    rows = torch.cat([CHART, CHART], 1).tolist()
    rows[4][5] = stray
    (tmp_path / "p.csv").write_text("\n".join(",".join(map(str, row)) for row in rows))
    with pytest.raises(PatchwashError, match="line 5"):
        PrinterMap.load(tmp_path / "p.csv")
