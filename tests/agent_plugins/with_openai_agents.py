import asyncio

from agents import Agent, OpenAIProvider, Runner
from openai import AsyncOpenAI
from temporalio import workflow
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from tests.agent_plugins import common


@workflow.defn
class Support:
    @workflow.run
    async def run(self) -> None:
        tool = activity_as_tool(common.lookup, start_to_close_timeout=common.TIMEOUT)
        agent = Agent("support", instructions=common.INSTRUCTIONS, model="gpt-5", tools=[tool])
        items = []
        for turn in common.TURNS:
            # The plugin cannot decode a message in a list if its content is a bare string.
            said = {"role": "user", "content": [{"type": "input_text", "text": turn}]}
            result = await Runner.run(agent, [*items, said])
            items = result.to_input_list()
        await common.finish()


def plugin():
    client = AsyncOpenAI(base_url=common.provider_url(), api_key="none")
    return OpenAIAgentsPlugin(
        ModelActivityParameters(start_to_close_timeout=common.TIMEOUT),
        OpenAIProvider(openai_client=client),
    )


if __name__ == "__main__":
    asyncio.run(common.converse(plugin, Support, [common.lookup]))
