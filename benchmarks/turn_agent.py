"""The agent whose turns are timed. A peer's server imports this too, so it needs no stepstore."""

import random
from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.language_models.chat_models import generate_from_stream
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

TOKENS = 50


class InstantModel(BaseChatModel):
    """Calls the tool for a question, and answers its result with random tokens."""

    @property
    def _llm_type(self) -> str:
        return "instant"

    def bind_tools(self, *_: object, **__: object) -> "InstantModel":
        return self

    def _stream(self, messages, *_: object, **__: object):
        if messages[-1].type == "tool":
            chunks = [AIMessageChunk(f"{random.getrandbits(24):x} ") for _ in range(TOKENS)]
        else:
            call = {"name": "look_up", "args": '{"order": "A-17"}', "id": uuid4().hex, "index": 0}
            chunks = [AIMessageChunk("", tool_call_chunks=[call])]
        return (ChatGenerationChunk(message=chunk) for chunk in chunks)

    async def _astream(self, messages, *_: object, **__: object):
        for chunk in self._stream(messages):
            yield chunk

    def _generate(self, messages, *_: object, **__: object):
        return generate_from_stream(self._stream(messages))


async def look_up(order: str) -> str:
    """Find an order."""
    return f"Order {order} was shipped on Monday."


agent = create_agent(InstantModel(), [look_up])
