"""Every error that stepstore raises. A message names the cause and, where there is one, the fix."""

from uuid import UUID


class StepstoreError(Exception):
    """The base of all stepstore errors."""


class ConfigurationError(StepstoreError):
    """A setting, a permission or the schema is wrong. Trying again will not help."""


class UnavailableError(StepstoreError):
    """Postgres, S3 or Temporal did not answer. Trying again may help."""


class OverloadedError(UnavailableError):
    """Postgres gave up on a statement, by a timeout of its own or for lack of a resource."""


class VanishedError(UnavailableError):
    """Retention removed a row that this process had cached. A fresh attempt does without it."""


class NotFoundError(StepstoreError):
    """No such session, step or checkpoint."""


class ErasedError(StepstoreError):
    """A write belongs to work that began before its session was pruned or erased."""


class TooLargeError(StepstoreError):
    """A payload is above `max_payload_size`."""


class ClaimError(StepstoreError):
    """A reference in Temporal is malformed, of an unknown version or from another store."""


class BlobError(StepstoreError):
    """A blob is missing or damaged."""

    def __init__(self, blob: UUID, problem: str) -> None:
        super().__init__(blob, problem)
        self.blob = blob
        self.problem = problem

    def __str__(self) -> str:
        return f"Blob {self.blob.hex} {self.problem}."


class UnlistedTypeError(StepstoreError):
    """A stored value names a type that the reader has not allowed."""


class RefusedError(StepstoreError):
    """Retention stopped, because it could not show that going on is safe."""
