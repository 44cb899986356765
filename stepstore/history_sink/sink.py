"""What everything that writes step rows shares."""

from collections.abc import Callable
from typing import Any

from temporalio.converter import ActivitySerializationContext

from stepstore.history_sink.content import ActivityContent, CopyPolicy
from stepstore.history_sink.places import Place, Places
from stepstore.history_sink.rows import AttemptRow
from stepstore.storage_driver.blobs import Blobs


class Sink:
    def __init__(
        self,
        blobs: Blobs,
        *,
        threshold: int,
        plain_delta: bool | None,
        redact: Callable[[Any], Any] | None,
        record_activities: bool,
    ) -> None:
        self.blobs = blobs
        self.threshold = threshold
        self.record_activities = record_activities
        self.places = Places(blobs, record_activities)
        self.policy = CopyPolicy(blobs, plain_delta, redact)

    def content(
        self, row: AttemptRow, place: Place, context: ActivitySerializationContext
    ) -> ActivityContent:
        assert place.workflow
        return ActivityContent(
            self.blobs, self.policy, row, (place.session, place.workflow), context
        )
