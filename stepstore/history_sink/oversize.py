"""Fails an activity once, with no retry, if its input, its result or its error is too large."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    PayloadConverter,
    WithSerializationContext,
)
from temporalio.exceptions import ApplicationError
from temporalio.worker import StartActivityInput

from stepstore.errors import TooLargeError
from stepstore.history_sink.content import describe_error
from stepstore.history_sink.input_payload import to_payload
from stepstore.history_sink.nodes import member
from stepstore.storage_driver.driver import FITS_INLINE
from stepstore.storage_driver.writer import check_size

_REFUSAL = "stepstore_refusal"
"""The keyword argument that stands in for a node's input, and says why."""
_LONGEST_METADATA = 1024


def final_failure(message: object) -> ApplicationError:
    return ApplicationError(str(message), type=TooLargeError.__name__, non_retryable=True)


def checked_size(payload: Payload, limit: int) -> int:
    """The size of a payload's data. Raises TooLargeError where the driver would."""
    size = len(payload.data)
    if size + _LONGEST_METADATA > limit:  # Measuring the whole payload copies it.
        check_size(payload.ByteSize(), limit)
    return size


def converted(converter: PayloadConverter, payload: Payload, original: Any) -> Any:
    """What to hand the SDK so that it need not convert again, and find iterators used up."""
    marker = Payload(data=b"raw")
    passes_raw = converter.to_payloads([RawValue(marker)]) == [marker]
    return RawValue(payload) if passes_raw else original


def guard_input(
    start: StartActivityInput, limit: int, has_default_converter: bool
) -> StartActivityInput:
    """In a workflow, replace a node's oversized input with one that fails the activity.

    The driver could only fail the workflow task, for ever. The same activity is scheduled either
    way, so a history replays under any limit.
    """
    (given,), converter, info = start.args, workflow.payload_converter(), workflow.info()
    if isinstance(converter, WithSerializationContext):
        converter = converter.with_context(
            ActivitySerializationContext(
                namespace=info.namespace,
                activity_id=start.activity_id,
                activity_type=start.activity,
                activity_task_queue=start.task_queue or info.task_queue,
                workflow_id=info.workflow_id,
                workflow_type=info.workflow_type,
                is_local=False,
            )
        )
    try:
        payload = to_payload(converter, given, has_default_converter)
        checked_size(payload, limit)
    except TooLargeError as error:
        return dataclasses.replace(start, args=[_refusal(given, error)])
    except Exception:  # The SDK raises this itself, once it has numbered the activity.
        return start
    return dataclasses.replace(start, args=[converted(converter, payload, given)])


def _refusal(given: Any, error: TooLargeError) -> dict[str, Any]:
    """Keeps only what identifies the step, since the config may be the large part."""
    config = member(given, "langgraph_config")
    metadata = {k: v for k, v in config["metadata"].items() if k.startswith("langgraph_")}
    return {
        "args": [],
        "kwargs": {_REFUSAL: f"The node's input is too large. {error}"},
        "langgraph_config": {
            "metadata": metadata,
            "execution_info": member(config, "execution_info"),
            "configurable": {"thread_id": member(member(config, "configurable"), "thread_id")},
        },
    }


def check_input(given: Any) -> None:
    if refusal := member(member(given, "kwargs"), _REFUSAL):
        raise final_failure(refusal)


def check_result(payload: Payload, limit: int) -> int:
    try:
        return checked_size(payload, limit)
    except TooLargeError as error:
        raise final_failure(f"The result is too large. {error}") from None


def oversized_error(
    error: BaseException, converter: DataConverter, limit: int
) -> ApplicationError | None:
    """The failure to raise in place of an error that is too large."""
    failure = Failure()
    try:
        converter.failure_converter.to_failure(error, converter.payload_converter, failure)
    except Exception:  # The SDK meets this as well, and reports it.
        return None
    payload_sizes = [payload.ByteSize() for payload in _payloads(failure)]
    # The driver can offload a failure's payloads, but not its messages and stack traces.
    text_size = failure.ByteSize() - sum(payload_sizes)
    try:
        check_size(max([text_size, *payload_sizes]), limit)
        if text_size < FITS_INLINE:
            return None
        problem = (
            f"Its text of {text_size:,} bytes is above Temporal's limit of {FITS_INLINE:,}. Put "
            "it in the `details` of an ApplicationError, which may be up to `max_payload_size`."
        )
    except TooLargeError as refusal:
        problem = str(refusal)
    kind, message = describe_error(error)
    return final_failure(f"The error is too large. {problem} It began: {kind}: {message[:200]}")


def _payloads(failure: Failure) -> Iterator[Payload]:
    yield failure.encoded_attributes
    yield from failure.application_failure_info.details.payloads
    yield from failure.canceled_failure_info.details.payloads
    if failure.HasField("cause"):
        yield from _payloads(failure.cause)
