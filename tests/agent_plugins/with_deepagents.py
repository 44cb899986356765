import asyncio

from langchain_anthropic import ChatAnthropic
from langchain_core.tools import tool
from temporalio import workflow
from temporalio.deepagents import (
    DeepAgentsPlugin,
    activity_as_tool,
    create_temporal_deep_agent,
    tool_as_activity,
)

from tests.agent_plugins import common

if common.VARIANT == "own tool":
    lookup = tool_as_activity(tool(common.lookup), start_to_close_timeout=common.TIMEOUT)
else:
    lookup = activity_as_tool(common.lookup, start_to_close_timeout=common.TIMEOUT)


@workflow.defn
class Support:
    @workflow.run
    async def run(self) -> None:
        agent = create_temporal_deep_agent(
            model="anthropic:claude-sonnet-4-5",
            system_prompt=common.INSTRUCTIONS,
            tools=[lookup],
        )
        messages = []
        for turn in common.TURNS:
            messages = (
                await agent.ainvoke(
                    {"messages": [*messages, ("user", turn)]},
                    {"configurable": {"thread_id": "thread", "user_id": "u1"}},
                )
            )["messages"]
        await common.finish()


def model(name):
    return ChatAnthropic(
        model=name.partition(":")[2], base_url=common.provider_url(), api_key="none"
    )


if __name__ == "__main__":
    asyncio.run(
        common.converse(lambda: DeepAgentsPlugin(model_provider=model), Support, [common.lookup])
    )
