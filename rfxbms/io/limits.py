"""How much is read from one file. Sizes are checked before memory is spent on them."""

import zipfile
from pathlib import Path

from rfxbms.errors import InputError

# A table of 100,000 subjects and 20 models has 2 million cells, and takes 40 MB as text.
MAX_BYTES = 500_000_000
MAX_CELLS = 20_000_000


def check_bytes(count: int, what: str = "the file") -> None:
    """Refuse more bytes than the limit."""
    if count > MAX_BYTES:
        raise InputError(f"{what} is too large: the limit is {MAX_BYTES / 1e6:g} MB")


def check_cells(count: int) -> None:
    """Refuse more cells than the limit."""
    if count > MAX_CELLS:
        raise InputError(f"the table is too large: the limit is {MAX_CELLS:,} cells")


def check_archive(path: Path) -> None:
    """Refuse a zip file that unpacks past the limit. No member unpacks past its declared size."""
    with zipfile.ZipFile(path) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()), "the unpacked file")
