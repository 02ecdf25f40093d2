"""A file's content as plain data, with a way back from any value to its place in the file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from moorage.model.errors import FieldPath, InvalidInput


class FileError(InvalidInput):
    """Bad input whose message already names the file, and the place in it."""


def file_error(name: str, line: int | None, cause: str) -> FileError:
    return FileError(f"{name}, line {line}: {cause}" if line else f"{name}: {cause}")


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

    def derive(self, data: Any, origin: Callable[[FieldPath], FieldPath]) -> "Document":
        """Other data, made from this. `origin` gives the path here of a path there."""

        def locate(error: InvalidInput) -> FileError:
            return self.locate(
                InvalidInput(str(InvalidInput(error.cause, error.path[2:])), origin(error.path))
            )

        return Document(self.name, data, locate)
