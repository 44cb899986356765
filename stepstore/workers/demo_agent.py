"""A research agent over a folder of text files. Copy it as the start of your own graph.

It plans, reads in parallel, analyses, checks its findings in a loop and writes a report. Every
file that it reads stays in the state, which so grows far past Temporal's payload limit.
"""

import operator
import os
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send
from temporalio import activity
from temporalio.exceptions import ApplicationError

from stepstore._util.text import human_bytes, printable

BYTES_TO_READ = 6_000_000
LARGEST_FILE = 1_000_000
READERS = 8
FINDINGS_IN_A_ROUND = 25
MOST_FINDINGS = 100
SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages", "test", "venv"}
NOTE = re.compile(r"\b(TODO|FIXME|XXX|HACK)\b")


class Finding(TypedDict):
    path: str
    line: int
    text: str


class Reading(TypedDict):
    folder: str
    paths: list[str]


class Research(TypedDict, total=False):
    folder: str
    report_path: str
    paths: list[str]
    documents: Annotated[dict[str, str], operator.or_]
    topics: list[tuple[str, int]]
    notes_found: int
    unchecked: list[Finding]
    confirmed: Annotated[list[Finding], operator.add]
    summary: str


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")


def plan(state: Research) -> Research:
    """Pick UTF-8 text files, folder by folder, until there is enough to read."""
    folder = Path(state["folder"])
    paths: list[str] = []
    total = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(f for f in folders if f not in SKIPPED_FOLDERS and f[0] != ".")
        for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
            if total >= BYTES_TO_READ:
                return {"paths": paths}
            if not path.is_file() or path.is_symlink() or not os.access(path, os.R_OK):
                continue
            size = path.stat().st_size
            is_report = path == Path(state["report_path"])
            if 0 < size <= LARGEST_FILE and not is_report and "\0" not in read_text(path):
                paths.append(str(path.relative_to(folder)))
                total += size
    if not paths:
        raise ApplicationError(
            f"{folder} holds no UTF-8 text file of up to {human_bytes(LARGEST_FILE)}.",
            non_retryable=True,
        )
    return {"paths": paths}


async def share_out(state: Research) -> list[Send]:
    shares = (state["paths"][reader::READERS] for reader in range(READERS))
    return [Send("read", {"folder": state["folder"], "paths": paths}) for paths in shares if paths]


def read(state: Reading) -> Research:
    return {"documents": {path: read_text(Path(state["folder"], path)) for path in state["paths"]}}


def analyse(state: Research) -> Research:
    """Find the notes that authors left for later, and the words that most files share."""
    if activity.info().attempt == 1:
        raise ApplicationError("The demo fails this node once, so that a retry shows.")
    words: Counter[str] = Counter()
    findings: list[Finding] = []
    for path, text in sorted(state["documents"].items()):
        words.update(sorted(set(re.findall(r"\b[^\W\d_]{9,30}\b", text.lower()))))
        for number, line in enumerate(text.split("\n"), 1):
            if NOTE.search(line):
                findings.append({"path": path, "line": number, "text": line.strip()[:200]})
    return {
        "topics": words.most_common(15),
        "notes_found": len(findings),
        "unchecked": findings[:MOST_FINDINGS],
    }


def check(state: Research) -> Research:
    """Look some findings up on disk again, and keep those that are still there."""
    confirmed = []
    for finding in state["unchecked"][:FINDINGS_IN_A_ROUND]:
        path = Path(state["folder"], finding["path"])
        lines = read_text(path).split("\n") if path.is_file() else []
        if any(finding["text"] in line for line in lines[finding["line"] - 1 : finding["line"]]):
            confirmed.append(finding)
    return {"confirmed": confirmed, "unchecked": state["unchecked"][FINDINGS_IN_A_ROUND:]}


async def check_or_report(state: Research) -> str:
    return "check" if state["unchecked"] else "report"


def report(state: Research) -> Research:
    documents = state["documents"]
    summary = (
        f"Read {len(documents):,} files ({sum(map(len, documents.values())):,} characters), found "
        f"{state['notes_found']:,} open notes and confirmed {len(state['confirmed']):,}."
    )
    sections = {
        "Words that most files share": [f"{n:>6}  {word}" for word, n in state["topics"]],
        "Confirmed notes": [f"{f['path']}:{f['line']}  {f['text']}" for f in state["confirmed"]],
    }
    text = f"# Research report\n\n{summary}\n"
    for title, lines in sections.items():
        # Indented, so that Markdown shows the files' text as text.
        text += f"\n## {title}\n\n" + "".join(f"    {printable(line)}\n" for line in lines)
    Path(state["report_path"]).write_text(text, encoding="utf-8")
    return {"summary": summary}


def research_graph() -> StateGraph[Research]:
    builder = StateGraph(Research)
    for node in (plan, read, analyse, check, report):
        builder.add_node(node.__name__, node, metadata={"execute_in": "activity"})
    builder.add_edge(START, "plan")
    builder.add_conditional_edges("plan", share_out, ["read"])
    builder.add_edge("read", "analyse")
    builder.add_edge("analyse", "check")
    builder.add_conditional_edges("check", check_or_report, ["check", "report"])
    builder.add_edge("report", END)
    return builder
