"""Text as editors and spreadsheets save it."""

import codecs
from pathlib import Path


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 of Excel's "Unicode text" and PowerShell's `>`. Lines end in \\n."""
    data = path.read_bytes()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
