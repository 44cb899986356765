"""The Functional API."""

import asyncio
from decimal import Decimal

from langchain_core.runnables import RunnableConfig
from langgraph.cache.memory import InMemoryCache
from langgraph.config import get_stream_writer
from langgraph.func import entrypoint, task
from langgraph.graph import add_messages
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, RetryPolicy, StreamWriter, interrupt

from tests.graphs.patterns.interrupts import asks
from tests.graphs.patterns.parts import EMPTY, Model, chain, says
from tests.graphs.probe import count, pattern, runs


@task
def double(number, *, plus=0):
    count("double")
    return number * 2 + plus


@task
async def ask(question):
    return interrupt(question)


TOOLS = {"double": double}


def by_name(name, number):
    return TOOLS[name](number)


@pattern
def async_entrypoint():
    @entrypoint()
    async def main(numbers):
        doubled = await asyncio.gather(*(double(n, plus=Decimal(1)) for n in numbers))
        return await by_name("double", sum(doubled))

    return main, runs([1, 2, 3], parallel=True)


@pattern
def synchronous_entrypoint():
    @entrypoint()
    def main(numbers, writer: StreamWriter):
        writer("starting")
        futures = [double(n) for n in numbers]
        total = sum(future.result() for future in futures)
        return {"total": total, "ok": interrupt(total), "more": double(total).result()}

    return main, runs([1, 2], Command(resume=True), modes=["custom"], parallel=True)


@pattern
def previous_and_final():
    model = Model(answer=lambda messages: f"seen {len(messages)}")

    @task
    def reply(messages):
        get_stream_writer()(len(messages))
        return model.invoke(messages)

    @entrypoint()
    async def chat(new, *, previous=None):
        messages = add_messages(previous or [], new)
        answer = await reply(messages)
        return entrypoint.final(value=answer, save=add_messages(messages, answer))

    return chat, runs(["hi"], ["again"], modes=["messages", "custom"])


@pattern
def interrupts_in_tasks():
    @entrypoint()
    async def main(number):
        return [await double(number), await ask("one?"), await ask("two?"), interrupt("three?")]

    return main, runs(1, *(Command(resume=each) for each in "abc"))


@pattern
def parallel_tasks_that_ask():
    @entrypoint()
    async def main(questions):
        return await asyncio.gather(*map(ask, questions), return_exceptions=False)

    async def script(probe):
        await probe.app.ainvoke(["a"], probe.config)
        (waiting,) = (await probe.state()).interrupts
        await probe.invoke(Command(resume={waiting.id: "yes"}))

    return main, script


@pattern
def tasks_that_fail_retry_or_are_cached():
    @task(retry_policy=RetryPolicy(initial_interval=0.01, jitter=False))
    def flaky():
        if count("flaky") == 1:
            raise ConnectionError
        return "up"

    @task(name="renamed")
    async def broken():
        raise KeyError("broken")

    @task(cache_policy=CachePolicy())
    def costly(key):
        return count("costly")

    @entrypoint(cache=InMemoryCache())
    async def main(key):
        try:
            await broken()
        except KeyError as error:
            return [repr(error), await flaky(), await costly(key), await costly(key)]

    async def script(probe):
        await probe.run(probe.thread)

    return main, script


@pattern
def an_entrypoint_that_fails_and_resumes():
    @task
    def flaky():
        return 1 / (count("flaky") - 1)

    @entrypoint()
    def main(number):
        return double(number).result() + flaky().result()

    return main, runs(1, None)


@pattern
def tasks_that_call_tasks():
    @task
    async def outer(number):
        return await double(number) + await ask("add?")

    @entrypoint()
    async def main(number):
        return await outer(number)

    return main, runs(1, Command(resume=10))


@pattern
def tasks_called_in_a_node():
    def node(state):
        first = double(1).result()
        return {"log": [first, interrupt("ok?"), double(first).result()]}

    return chain(node=node), runs(EMPTY, Command(resume="yes"))


@pattern
def an_entrypoint_that_calls_graphs():
    inner = chain(x=lambda state: {"log": [count("x")]}, ask=asks("ok?")).compile()

    @entrypoint()
    async def child(number):
        return await double(number)

    @entrypoint()
    async def main(number):
        return [await child.ainvoke(number), await inner.ainvoke(EMPTY)]

    return main, runs(1, Command(resume="yes"))


@pattern
def a_synchronous_entrypoint_that_calls_a_graph():
    inner = chain(x=lambda state: {"log": [count("x")]}, ask=asks("ok?")).compile()

    @entrypoint()
    def main(given):
        return inner.invoke(given)

    return main, runs(EMPTY, Command(resume="yes"))


@pattern
def an_entrypoint_as_a_node():
    @entrypoint()
    async def inner(state):
        return {"log": [await double(len(state["log"]))]}

    return chain(a=says("a"), inner=inner), runs(EMPTY)


@pattern
def an_entrypoint_with_a_store():
    @entrypoint(store=InMemoryStore())
    def main(key, *, store: BaseStore, config: RunnableConfig):
        place = (config["configurable"]["thread_id"],)
        missing = store.get(place, key)
        store.put(place, key, {"n": double(1).result()})
        found = [(item.key, item.value, item.score) for item in store.search(place)]
        return [missing, store.get(place, key).value, [list(each) for each in sorted(found)]]

    return main, runs("a", "b")


@pattern
def an_entrypoint_that_adds_to_a_result():
    @task(cache_policy=CachePolicy())
    async def draft(subject):
        return ["draft"]

    @entrypoint(cache=InMemoryCache())
    async def review(subject):
        letters = []
        for _ in range(2):
            letters.append(await draft(subject))
            letters[-1].append("footer")
            await double(1)
        return [*letters, interrupt("send?")]

    async def script(probe):
        await probe.invoke(probe.thread)
        await probe.invoke(Command(resume="yes"))

    return review, script


@pattern
def an_entrypoint_that_invokes_graphs_in_turn():
    inner = chain(a=says("a"), notify=lambda state: None).compile()

    @entrypoint()
    async def flow(given):
        return [await inner.ainvoke(given), await inner.ainvoke(given), await double(1)]

    return flow, runs(EMPTY, subgraphs=False)


@pattern
def an_entrypoint_that_does_what_no_checkpoint_keeps():
    streamed = chain(a=says("a"), b=says("b")).compile()
    unsaved = chain(a=lambda state: {"log": [count("unsaved")]}).compile(checkpointer=False)

    @entrypoint(store=InMemoryStore())
    async def flow(way, store: BaseStore, config: RunnableConfig):
        if way == "stream":
            found = [chunk async for chunk in streamed.astream(EMPTY)]
        elif way == "unsaved":
            found = await unsaved.ainvoke(EMPTY)
        else:
            place = (config["configurable"]["thread_id"],), "seen"
            found = await store.aget(*place) is not None
            await store.aput(*place, {})
        return [found, await double(1), await double(2)]

    return flow, runs("stream", "unsaved", "store")
