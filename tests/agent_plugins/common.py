"""What the three programs share. Each runs one conversation of two turns, and exits."""

import os
import sys
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from stepstore import Stepstore

INSTRUCTIONS = "Be brief."
TURNS = ["Please use lookup", "Thank you"]
TIMEOUT = timedelta(seconds=60)
VARIANT = sys.argv[-1]


def provider_url():
    return os.environ["PROVIDER_URL"]


@activity.defn
async def lookup(query: str) -> str:
    """Look a reservation up."""
    return f"{query} is confirmed"


@activity.defn
async def audit() -> None:
    """No tool, and so no step."""


async def finish():
    await workflow.execute_activity(audit, start_to_close_timeout=TIMEOUT)


async def converse(plugin, conversation, activities=(), **options):
    """Once with the store, and once on a worker without it, which only the reconciler can see."""
    async with Stepstore(os.environ["DATABASE_URL"]) as store:
        for name, plugins in (("recorded", [plugin(), store.plugin()]), ("unrecorded", [plugin()])):
            client = await Client.connect(
                os.environ["TEMPORAL_ADDRESS"],
                namespace=os.environ["TEMPORAL_NAMESPACE"],
                plugins=plugins,
            )
            async with Worker(
                client,
                task_queue=name,
                workflows=[conversation],
                activities=[audit, *activities],
                workflow_runner=UnsandboxedWorkflowRunner(),
                **options,
            ):
                await client.execute_workflow(
                    conversation.run, id=name, task_queue=name, execution_timeout=TIMEOUT
                )
