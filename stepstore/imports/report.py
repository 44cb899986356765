"""The result of an import."""

from dataclasses import dataclass, field


@dataclass
class ImportReport:
    """What `store.import_checkpoints` copied."""

    threads: int = 0
    checkpoints: int = 0
    already_there: int = 0
    bytes_before: int = 0
    """The size of the source's tables."""
    bytes_after: int = 0
    """How much the store's tables and objects grew in this run."""
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each thread that was not copied in full was left, by thread id."""
    memories: int = 0
    """The items of the source's Store that are now here, also from an earlier run."""
