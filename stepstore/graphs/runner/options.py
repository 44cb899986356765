"""A node's activity options, and when its activity is tried again."""

import inspect
import random
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from langgraph.errors import is_invalid_resume
from langgraph.types import RetryPolicy as GraphRetryPolicy
from temporalio import workflow
from temporalio.api.common.v1 import RetryPolicy as RetryPolicyMessage
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ApplicationError

from stepstore._util.text import to_bytes
from stepstore.errors import (
    ConfigurationError,
    FencedError,
    GraphChangedError,
    NodeLostError,
    UnsendableError,
)
from stepstore.history_sink.content import describe_error
from stepstore.upstream import pregel

LOST_ATTEMPTS = 6
"""A node fails once this many attempts have timed out or lost their worker."""

# Plain LangGraph has no time limit, and heartbeats find a dead worker.
_DEFAULTS = {
    "start_to_close_timeout": timedelta(days=7),
    "heartbeat_timeout": timedelta(seconds=10),
    "cancellation_type": workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
}
_AFTER_A_LOSS = RetryPolicy(timedelta(seconds=0.2))
_FOR_EACH_NODE = ("start_to_close_timeout", "schedule_to_close_timeout", "retry_policy")
_WHOLE_RUN = {
    "start_to_close_timeout": timedelta(days=3650),
    # The run counts its losses itself, and starts the activity anew when these are used up.
    "retry_policy": replace(
        _AFTER_A_LOSS, maximum_interval=timedelta(seconds=2), maximum_attempts=10
    ),
}
# Each run of a node is a step of its own, so it cannot have a fixed id.
_NOT_OPTIONS = {"activity", "activity_id", "arg", "args", "result_type"}
_NAMES = {"execute_in", "summary_fn", *inspect.signature(workflow.execute_activity).parameters}
_TYPES: dict[str, type] = {
    **{name: timedelta for name in _NAMES if name.endswith("_timeout")},
    **{"retry_policy": RetryPolicy, "task_queue": str, "summary": str, "priority": Priority},
    "cancellation_type": workflow.ActivityCancellationType,
    "versioning_intent": workflow.VersioningIntent,
}
_LONGEST_NAME = 1000
_LONGEST_FAIRNESS_KEY = 64
_COMMON_WORDS = ("priority", "summary")
"""In a node's metadata, a value of another type under these is the user's own."""

Options = dict[str, Any]


def split(given: Mapping[str, Any]) -> tuple[Options, dict[str, Options]]:
    """`activity_options` as the options for all nodes, and those for each node that it names."""
    named = {key: dict(value) for key, value in given.items() if isinstance(value, Mapping)}
    for_all = {key: value for key, value in given.items() if key not in named}
    for owner, options in {"activity_options": for_all, **named}.items():
        _check(options, repr(owner))
    return for_all, named


def in_metadata(metadata: Mapping[str, Any], owner: str) -> Options:
    options = {
        key: value
        for key, value in metadata.items()
        if key in _NAMES - _NOT_OPTIONS
        and (key not in _COMMON_WORDS or isinstance(value, _TYPES[key]))
    }
    _check(options, f"The node {owner}")
    return options


def _check(options: Options, owner: str) -> None:
    for key, value in options.items():
        if key not in _NAMES - _NOT_OPTIONS:
            known = ", ".join(sorted(_NAMES - _NOT_OPTIONS))
            raise ConfigurationError(f"{owner} has the unknown option {key!r}. Use one of {known}.")
        if key == "execute_in" and value not in ("activity", "workflow"):
            raise ConfigurationError(f"{owner} has execute_in={value!r}. Use activity or workflow.")
        if value is not None and not isinstance(value, wanted := _TYPES.get(key, object)):
            raise ConfigurationError(
                f"{owner} has a {type(value).__module__}.{type(value).__name__} as its {key}. "
                f"Give a {wanted.__module__}.{wanted.__name__}."
            )
        if isinstance(value, timedelta) and value <= timedelta():
            raise ConfigurationError(f"{owner} has a {key} of {value}. It must be above zero.")
        if key == "summary_fn" and not (value is None or callable(value)):
            raise ConfigurationError(f"{owner} has a summary_fn that is no function.")
    _check_for_temporal(options, owner)


def _check_for_temporal(options: Options, owner: str) -> None:
    """Temporal would reject these in each workflow task that starts the activity, for ever."""
    check_length(options.get("task_queue") or "", f"{owner} has a task_queue that")
    if priority := options.get("priority"):
        key = priority.fairness_key or ""
        check_length(key, f"{owner} has a fairness_key that", _LONGEST_FAIRNESS_KEY)
    if policy := options.get("retry_policy"):
        try:
            policy.apply_to_proto(RetryPolicyMessage())
        except (AttributeError, TypeError, ValueError) as error:
            raise ConfigurationError(f"{owner} has an invalid retry_policy: {error}.") from error


def check_length(name: str, what: str, longest: int = _LONGEST_NAME) -> None:
    if (size := len(to_bytes(name))) > longest:
        raise ConfigurationError(
            f"{what} is {size:,} bytes long, and Temporal allows {longest:,}. Shorten it."
        )


def most_lost(options: Options) -> int:
    policy: RetryPolicy | None = options.get("retry_policy")
    return (policy and policy.maximum_attempts) or LOST_ATTEMPTS


def for_temporal(options: Options, policies: Sequence[GraphRetryPolicy]) -> Options:
    """The arguments of `start_activity`. The activity itself says which failures are final."""
    given = {
        key: value for key, value in options.items() if key not in ("execute_in", "summary_fn")
    }
    policy: RetryPolicy | None = options.get("retry_policy")
    if policies or not policy:
        retries = max((each.max_attempts - 1 for each in policies), default=0)
        policy = replace(policy or _AFTER_A_LOSS, maximum_attempts=most_lost(options) + retries)
    return _DEFAULTS | given | {"retry_policy": policy}


def for_whole_run(options: Options) -> Options:
    """The same for an activity that has many nodes or tasks inside it."""
    return for_temporal(without_limits(options), ()) | _WHOLE_RUN


def without_limits(options: Options) -> Options:
    return {key: value for key, value in options.items() if key not in _FOR_EACH_NODE}


def as_graph_policy(policy: RetryPolicy) -> GraphRetryPolicy:
    """Temporal's retry policy, for a node or a task that has no activity of its own."""

    def may_pass(error: Exception) -> bool:
        is_listed = describe_error(error)[0] in (policy.non_retryable_error_types or ())
        return not (is_listed or is_final(error) or is_invalid_resume(error))

    longest = policy.maximum_interval or policy.initial_interval * 100
    return GraphRetryPolicy(
        initial_interval=policy.initial_interval.total_seconds(),
        backoff_factor=policy.backoff_coefficient,
        max_interval=longest.total_seconds(),
        max_attempts=policy.maximum_attempts or sys.maxsize,
        jitter=False,
        retry_on=may_pass,
    )


def is_final(error: Exception) -> bool:
    """Whether no policy of Temporal's is to try again."""
    if isinstance(error, ApplicationError):
        return error.non_retryable
    return isinstance(error, UnsendableError | NodeLostError | GraphChangedError | FencedError)


def next_delay(
    policies: Sequence[GraphRetryPolicy], error: Exception, failures: int
) -> timedelta | None:
    """How long LangGraph would wait before it ran the node again. None if it would not."""
    policy = next((each for each in policies if pregel.should_retry_on(each, error)), None)
    if policy is None or failures >= policy.max_attempts:
        return None
    seconds = policy.initial_interval * policy.backoff_factor ** (failures - 1)
    seconds = min(policy.max_interval, seconds) + (random.uniform(0, 1) if policy.jitter else 0)
    # Temporal takes a delay of zero for none, and would use its own.
    return timedelta(seconds=max(seconds, 0.001))
