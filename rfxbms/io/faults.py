"""Turn what goes wrong while reading into an InputError that names the file."""

import contextlib
import warnings
from collections.abc import Iterator

from rfxbms.errors import InputError


@contextlib.contextmanager
def naming(source: object) -> Iterator[None]:
    """Put the source's name, if it has one, before the message of an error."""
    try:
        yield
    except (InputError, OSError) as error:
        message = getattr(error, "strerror", None) or str(error)
        raise InputError(f"{source}: {message}" if source else message) from error


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Run a library's parser. They raise errors of every type on a damaged file."""
    try:
        with warnings.catch_warnings():
            # Their warnings are about styles, objects and other parts that hold no numbers.
            warnings.simplefilter("ignore")
            yield
    except (InputError, FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except Exception as error:
        raise InputError(f"the file is damaged, or is not {kind} ({error})") from error
