import asyncio

from agents import Agent, ModelSettings, OpenAIProvider, Runner
from openai import AsyncOpenAI
from temporalio import workflow
from temporalio.contrib.workflow_streams import WorkflowStream
from temporalio.openai_agents import ModelActivityParameters, OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool

from tests.agent_plugins import common

STREAMS = common.VARIANT == "streamed"


@workflow.defn
class Support:
    def __init__(self):
        self.stream = WorkflowStream()

    @workflow.run
    async def run(self) -> None:
        tool = activity_as_tool(common.lookup, start_to_close_timeout=common.TIMEOUT)
        agent = Agent("support", instructions=common.INSTRUCTIONS, model="gpt-5", tools=[tool])
        agent.model_settings = ModelSettings(include_usage=True)
        items = []
        for turn in common.TURNS:
            # The plugin cannot decode a message in a list if its content is a bare string.
            said = {"role": "user", "content": [{"type": "input_text", "text": turn}]}
            if STREAMS:
                result = Runner.run_streamed(agent, [*items, said])
                async for _ in result.stream_events():
                    pass
            else:
                result = await Runner.run(agent, [*items, said])
            items = result.to_input_list()
        await common.finish()


def plugin():
    client = AsyncOpenAI(base_url=common.provider_url(), api_key="none")
    return OpenAIAgentsPlugin(
        ModelActivityParameters(start_to_close_timeout=common.TIMEOUT, streaming_topic="events"),
        # Over Chat Completions, a stream's items and responses have no ids to tell them apart.
        OpenAIProvider(openai_client=client, use_responses=not STREAMS),
    )


if __name__ == "__main__":
    asyncio.run(common.converse(plugin, Support, [common.lookup]))
