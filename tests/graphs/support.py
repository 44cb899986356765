from langgraph.graph import END

from tests.graphs.patterns.parts import chain

THREAD = {"configurable": {"thread_id": "thread"}}


def events(history, kind):
    field = f"{kind}_event_attributes"
    return [getattr(event, field) for event in history.events if event.HasField(field)]


def repeating(node, times, **options):
    """A graph whose one node runs until the log has this many entries."""
    builder = chain(step=(node, options))
    return builder.add_conditional_edges("step", lambda s: "step" if len(s["log"]) < times else END)


async def collect(chunks):
    return [chunk async for chunk in chunks]
