"""The demo agent's workflow and worker. Run it with `python -m stepstore.workers.demo_worker`."""

from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import Worker

with workflow.unsafe.imports_passed_through():
    import asyncio

    from temporalio.envconfig import ClientConfig
    from temporalio.langgraph import LangGraphPlugin, graph

    from stepstore import Stepstore, WorkflowSaver
    from stepstore.workers.demo_agent import research_graph

TASK_QUEUE = "stepstore-demo"


@workflow.defn
class ResearchWorkflow:
    @workflow.run
    async def run(self, folder: str, report_path: str) -> str:
        agent = graph("research").compile(checkpointer=WorkflowSaver())
        state = await agent.ainvoke(
            {"folder": folder, "report_path": report_path},
            {"configurable": {"thread_id": workflow.info().workflow_id}},
        )
        return str(state["summary"])


def research_worker(client: Client, task_queue: str = TASK_QUEUE) -> Worker:
    """The worker takes stepstore's plugin from its client."""
    langgraph = LangGraphPlugin(
        graphs={"research": research_graph()},
        default_activity_options={
            "start_to_close_timeout": timedelta(minutes=2),
            "retry_policy": RetryPolicy(maximum_attempts=3),
        },
    )
    return Worker(client, task_queue=task_queue, workflows=[ResearchWorkflow], plugins=[langgraph])


async def main() -> None:
    settings = ClientConfig.load_client_connect_config()
    settings.setdefault("target_host", "localhost:7233")
    async with Stepstore.from_env() as store:
        settings["plugins"] = [*settings.get("plugins", []), store.plugin()]
        client = await Client.connect(**settings)
        await research_worker(client).run()


if __name__ == "__main__":
    asyncio.run(main())
