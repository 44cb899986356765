"""Reads the system prompt in a request to a model."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from stepstore.usage.fields import first_at


def system_prompt(request: Mapping[str, Any]) -> str:
    """From a provider's request, or from `{"messages": ...}` with LangChain's message objects.

    Only the system messages at the start count, so a long conversation is never walked.
    """
    messages = first_at(request, "messages input")
    leading = takewhile(_is_system, messages) if isinstance(messages, list) else ()
    contents = [first_at(request, "system instructions")]
    contents += [first_at(message, "content") for message in leading]
    blocks = (b for each in contents for b in (each if isinstance(each, list) else [each]))
    texts = (block if isinstance(block, str) else first_at(block, "text") for block in blocks)
    return "\n\n".join(text for text in texts if text and isinstance(text, str))


def _is_system(message: Any) -> bool:
    return first_at(message, "role type") in ("system", "developer")
