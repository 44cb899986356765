"""The messages that an agent appends, one a step."""

import gzip
import json
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

SLICE_SIZES = {"research": 100_000, "notes": 400, "words": 10}


def messages(workload: str, count: int, data: str | None) -> list[dict]:
    if workload == "replies":
        return [_reply(n, each["content"]) for n, each in enumerate(messages("words", count, data))]
    source = _chat(data) if workload == "chat" else _source_text(SLICE_SIZES[workload])
    found = list(islice(source, count))
    if len(found) < count:
        raise SystemExit(f"The {workload} workload has {len(found)} messages and needs {count}.")
    return found


def _reply(number: int, text: str) -> dict:
    """Every other one is a model's response, with what it was billed."""
    if number % 2 == 0:
        return {"role": "user", "content": text}
    usage = {"prompt_tokens": 1000 + number, "completion_tokens": 50}
    return {
        "role": "assistant",
        "content": text,
        "id": str(number),
        "model": "gpt-4o",
        "usage": usage,
    }


def _chat(path: str) -> Iterator[dict]:
    """Recorded conversations joined into one, with only the first one's system message."""
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as lines:
        for number, line in enumerate(lines):
            for message in json.loads(line)["messages"]:
                if number == 0 or message["role"] != "system":
                    yield message


def _source_text(size: int) -> Iterator[dict]:
    root = Path(sysconfig.get_path("stdlib"))
    text = ""
    for top in sorted(path for path in root.iterdir() if path.name != "site-packages"):
        for path in [top] if top.suffix == ".py" else sorted(top.rglob("*.py")):
            text += path.read_text(encoding="utf-8", errors="replace")
            while len(text) >= size:
                yield {"role": "tool", "content": text[:size], "tool_call_id": "call"}
                text = text[size:]
