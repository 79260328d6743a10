import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


PAGES = ("cleaners", "attacks", "patches", "certify", "hardening", "flags", "vae")
PAGES += ("rendering", "guard")


@pytest.mark.parametrize("page", [f"{name}.md" for name in PAGES])
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
