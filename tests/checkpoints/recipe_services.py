"""Stand-ins for what the recipes leave to their reader: a model and a payment service."""

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

refunds = []


class Scripted(BaseChatModel):
    """Repeats what it has been told. Asked about an order, it looks that up and refunds it."""

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        last = messages[-1]
        if last.text.startswith("Refunded"):
            message = AIMessage(last.text)
        elif last.type == "tool":
            call = {"name": "refund", "args": {"order": "A7", "dollars": 30}, "id": "second"}
            message = AIMessage("", tool_calls=[call])
        elif "order A7" in last.text:
            call = {"name": "look_up", "args": {"order": "A7"}, "id": "first"}
            message = AIMessage("", tool_calls=[call])
        else:
            message = AIMessage(" ".join(m.content for m in messages if m.type == "human"))
        return ChatResult(generations=[ChatGeneration(message=message)])


model = Scripted()


async def refund(amount):
    refunds.append(amount)
    return f"receipt for {amount}"
