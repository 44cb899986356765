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


class InvalidItemError(StepstoreError, ValueError):
    """An item, a filter or a page that was given to `store.memories()` is malformed."""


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


class NeedsGraphError(StepstoreError):
    """Only the graph's own reducers can rebuild this state."""


class RefusedError(StepstoreError):
    """Retention stopped, because it could not show that going on is safe."""


class UnsendableError(StepstoreError):
    """A value cannot be serialized, and so cannot pass between a workflow and an activity."""


class RemoteError(StepstoreError):
    """Stands for a graph's exception whose class this process has not imported."""


class NodeLostError(StepstoreError):
    """A node's activity timed out, or lost its worker, as often as is allowed."""


class ThreadBusyError(StepstoreError):
    """A thread has a run already."""


class GraphChangedError(StepstoreError):
    """A thread was to go on at a node that its graph no longer has."""


class NoWorkerError(StepstoreError):
    """No worker took up a call that needs one at once."""


class FencedError(StepstoreError):
    """A write comes from a run that was cancelled, or from an attempt that another has replaced."""


class RunCancelledError(StepstoreError):
    """A run was cancelled or terminated."""


class ChunksExpiredError(StepstoreError):
    """A remote run's chunks are no longer kept. `state` is its output."""

    def __init__(self, state: object) -> None:
        super().__init__(state)
        self.state = state

    def __str__(self) -> str:
        return (
            "This run's chunks have expired. Its final state is this error's `state`, and what "
            "`await join(config)` gives."
        )
