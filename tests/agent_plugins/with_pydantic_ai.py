import asyncio

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from temporalio import workflow

from tests.agent_plugins import common

agent = Agent(
    OpenAIChatModel("gpt-5", provider=OpenAIProvider(common.provider_url(), "none")),
    name="support",
    instructions=common.INSTRUCTIONS,
    tools=[common.lookup],
    capabilities=[TemporalDurability()],
)


@workflow.defn
class Support:
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self) -> None:
        messages = []
        for turn in common.TURNS:
            messages = (await agent.run(turn, message_history=messages)).all_messages()
        await common.finish()


if __name__ == "__main__":
    asyncio.run(common.converse(PydanticAIPlugin, Support))
