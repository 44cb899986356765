"""Stand-ins for what the recipes leave to their reader: a model and a payment service."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from temporalio import activity

refunds = []


class Scripted(BaseChatModel):
    """Repeats what it has been told. Fails at first on "flaky", and multiplies with a tool."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        last = messages[-1]
        if last.content == "flaky" and activity.info().attempt == 1:
            raise ConnectionError("The model is busy.")
        if last.type == "tool":
            assert last.tool_call_id == messages[-2].tool_calls[0]["id"]
            message = AIMessage(f"It is {last.content}.")
        elif last.content == "6 times 7?":
            call = {"name": "multiply", "args": {"a": 6, "b": 7}, "id": "call"}
            message = AIMessage("", tool_calls=[call])
        else:
            message = AIMessage(" ".join(m.content for m in messages if m.type == "human"))
        return ChatResult(generations=[ChatGeneration(message=message)])


model = Scripted()


async def refund(amount):
    refunds.append(amount)
    return f"receipt for {amount}"
