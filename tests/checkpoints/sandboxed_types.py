"""A workflow whose classes the sandbox defines anew for each run."""

import enum
from dataclasses import dataclass
from datetime import UTC, datetime

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from pydantic import BaseModel
    from temporalio.langgraph import graph

    import stepstore


class Mood(enum.Enum):
    CALM = "calm"


@dataclass(frozen=True)
class Visit:
    mood: Mood
    at: datetime


class Diary(BaseModel):
    visits: tuple[Visit, ...]


@workflow.defn
class Remembers:
    @workflow.run
    async def run(self, write: bool) -> list:
        app = graph("agent").compile(checkpointer=stepstore.WorkflowSaver(memory=True))
        config = {"configurable": {"thread_id": "t"}}
        at = datetime(2020, 1, 1, tzinfo=UTC)
        diary = Diary(visits=(Visit(Mood.CALM, at),))
        if write:
            await app.ainvoke({"log": [diary]}, config)
        stored, workers_own = (await app.aget_state(config)).values["log"]
        return [stored == diary, repr(workers_own)]
