"""The file in which `export --cursor` keeps its place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from stepstore.errors import ConfigurationError


class CursorFile:
    """It is replaced whole or not at all, so an export that fails is simply repeated."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self._draft = self._path.parent / f".{self._path.name}.{os.getpid()}"

    def __enter__(self) -> Self:
        with self._explained():
            self._draft.touch()  # A folder that cannot be written should fail before the export.
        return self

    def __exit__(self, *_: object) -> None:
        self._draft.unlink(missing_ok=True)

    def read(self) -> str | None:
        """None if there is no such file yet, or an empty one."""
        with self._explained():
            if not self._path.exists():
                return None
            return self._path.read_text(encoding="utf-8-sig", errors="replace").strip() or None

    def write(self, cursor: str) -> None:
        with self._explained(), self._draft.open("w", encoding="utf-8") as draft:
            print(cursor, file=draft, flush=True)
            os.fsync(draft.fileno())
        with self._explained():
            self._draft.replace(self._path)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigurationError(
                f"Cannot use {str(self._path)!r} for the cursor: {error.strerror}."
            ) from error
