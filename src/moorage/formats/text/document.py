"""A file's content as plain data, with a way back from any value to its place in the file."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from moorage.model.errors import FieldPath, InvalidInput


class FileError(InvalidInput):
    """Bad input whose message already names the file, and the place in it."""


def file_error(name: str, line: int | None, cause: str) -> FileError:
    return FileError(f"{name}, line {line}: {cause}" if line else f"{name}: {cause}")


@contextmanager
def blame_line(name: str, line: int | None) -> Iterator[None]:
    """Give the file and the line for any error that has none yet."""
    try:
        yield
    except FileError:
        raise
    except InvalidInput as error:
        raise file_error(name, line, str(error)) from None


class FileWarning(UserWarning):
    """Part of a file was not understood. The message names the place, and what was done about it."""


def file_warning(name: str, line: int | None, cause: str) -> None:
    warnings.warn(str(file_error(name, line, cause)), FileWarning, stacklevel=2)


@dataclass(frozen=True)
class Document:
    """Every scalar in `data` is the text that was typed, but for null and JSON's true and false."""

    name: str
    data: Any
    locate: Callable[[InvalidInput], FileError]

    @contextmanager
    def blame(self, *path: str | int) -> Iterator[None]:
        """Give the file and the line for any error about the value at `path`."""
        try:
            yield
        except FileError:
            raise
        except InvalidInput as error:
            raise self.locate(error.under(*path)) from None

    def warn(self, cause: str, *path: str | int) -> None:
        """Warn of the value at `path`. Finding its line may parse the file again, so call it seldom."""
        warnings.warn(str(self.locate(InvalidInput(cause, path))), FileWarning, stacklevel=2)

    def derive(self, data: Any, origin: Callable[[FieldPath], FieldPath]) -> "Document":
        """Other data, made from this. `origin` gives the path here of a path there."""

        def locate(error: InvalidInput) -> FileError:
            return self.locate(
                InvalidInput(str(InvalidInput(error.cause, error.path[2:])), origin(error.path))
            )

        return Document(self.name, data, locate)
