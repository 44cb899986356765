"""Waiting for a person."""

from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from tests.graphs.patterns.parts import EMPTY, Log, chain, says, side_by_side
from tests.graphs.probe import count, pattern, runs


class Decision(BaseModel):
    approved: bool


def asks(question):
    def node(state):
        count(question)
        return {"log": [interrupt(question)]}

    return node


@pattern
def approval():
    async def script(probe):
        await probe.invoke(EMPTY)
        await probe.state()
        await probe.invoke(Command(resume={"approved": False}))

    return chain(a=says("a"), ask=asks("ok?"), b=says("b")), script


@pattern
def three_questions_in_one_node():
    def ask(state):
        return {"log": [interrupt("name"), interrupt("age"), interrupt("town")]}

    return chain(ask=ask), runs(EMPTY, *(Command(resume=each) for each in ("Ann", 0, "Oslo")))


@pattern
def asking_until_the_answer_is_valid():
    def ask(state):
        question = "a number"
        while not isinstance(answer := interrupt(question), int):
            question = f"{answer} is no number"
        return {"log": [answer]}

    return chain(ask=ask), runs(EMPTY, Command(resume="x"), Command(resume=3))


@pattern
def one_question_after_another():
    return chain(a=asks("a"), b=asks("b")), runs(EMPTY, Command(resume=1), Command(resume=2))


@pattern
def parallel_interrupts_resumed_by_id():
    async def script(probe):
        await probe.run(EMPTY, parallel=True)
        await probe.run(Command(resume="to whom?"))
        for _ in range(2):
            waiting = sorted((await probe.state()).interrupts, key=lambda each: each.value)
            answers = {each.id: each.value * 2 for each in waiting[:2]}
            await probe.run(Command(resume=answers), parallel=True)

    builder = StateGraph(Log).add_node("ask", lambda n: {"log": [interrupt(n)]})
    return builder.add_conditional_edges(
        START, lambda _: [Send("ask", n) for n in (1, 2, 3)]
    ), script


@pattern
def an_interrupt_beside_a_node_that_finishes():
    graph = side_by_side(ask=asks("ok?"), work=lambda state: {"log": [count("work")]})
    return graph, runs(EMPTY, Command(resume="yes"), parallel=True)


@pattern
def breakpoints():
    graph = chain(a=says("a"), b=says("b"), c=says("c"))

    async def script(probe):
        await probe.run(EMPTY)
        await probe.update({"log": ["edit"]})
        await runs(None, None, None)(probe)
        await probe.invoke(EMPTY, interrupt_before=["a"])

    return graph.compile(interrupt_before=["b"], interrupt_after=["b"]), script


@pattern
def resume_with_an_update():
    def ask(state):
        return {"log": [interrupt("ok?"), len(state["log"])]}

    resume = Command(resume="yes", update={"log": ["y" * 2000]})
    return chain(ask=ask), runs({"log": ["x" * 2000]}, resume)


@pattern
def a_new_input_drops_the_question():
    return chain(ask=asks("ok?")), runs(EMPTY, {"log": ["new"]}, Command(resume="yes"))


@pattern
def an_answer_with_a_schema():
    def ask(state):
        return {"log": [interrupt("ok?", response_schema=Decision)]}

    async def script(probe):
        await probe.run(EMPTY)
        try:
            await probe.app.ainvoke(Command(resume={"approved": "perhaps"}), probe.config)
        except ValueError as error:
            probe.note("error", [type(error), error.errors()[0]["loc"]])
        await probe.update(None, as_node="__copy__")
        await probe.run(Command(resume={"approved": True}))

    return chain(ask=ask), script


@pattern
def a_retry_keeps_the_answer():
    def ask(state):
        answer = interrupt("ok?")
        if count("after") == 1:
            raise ConnectionError
        return {"log": [answer]}

    policy = RetryPolicy(initial_interval=0.01, jitter=False)
    return chain(ask=(ask, {"retry_policy": policy})), runs(EMPTY, Command(resume="yes"))


@pattern
def an_interrupt_in_a_router():
    builder = chain(a=says("a")).add_node("b", says("b"))
    builder.add_conditional_edges("a", lambda state: interrupt("where?"))
    return builder, runs(EMPTY, Command(resume="b"))


@pattern
def answering_again_from_an_old_checkpoint():
    async def script(probe):
        await probe.run(EMPTY)
        asked = await probe.state()
        await probe.run(Command(resume="first"))
        await probe.run(None, asked.config)
        await probe.run(Command(resume="second"))

    return chain(a=says("a"), ask=asks("ok?")), script


@pattern
def a_resume_that_replaces_the_send_which_asked():
    builder = StateGraph(Log).add_node("ask", lambda sent: {"log": [sent, interrupt("go on?")]})
    builder.add_conditional_edges(START, lambda state: [Send("ask", "first")])
    return builder, runs(EMPTY, Command(resume="yes", goto=[Send("ask", "second")]))
