"""What sample stores hold of the Agent Server's API and of memories, from release 0.3 on."""

from uuid import UUID

from stepstore.server import create_app, running_worker
from tests.server.support import APP, in_process

THREAD, ASSISTANT = str(UUID(int=1)), str(UUID(int=2))
_TOKEN = "a-store-with-a-codec-needs-a-token"


def api_of(store, client):
    app = create_app(store, APP, client=client, token=_TOKEN)
    return in_process(app, headers={"Authorization": f"Bearer {_TOKEN}"})


async def write(store, client):
    api = api_of(store, client)
    await api.assistants.create("chat", assistant_id=ASSISTANT, context={"tone": "dry"})
    await api.assistants.update(ASSISTANT, name="Second", config={"tags": ["new"]})
    await api.threads.create(thread_id=THREAD, metadata={"title": "Owls"})
    async with running_worker(store, APP, client=client):
        await api.runs.wait(THREAD, ASSISTANT, input={"messages": ["use shout"]})
    await api.runs.create(THREAD, "chat", input={"messages": ["later"]}, after_seconds=1)
    await api.crons.create("steps", schedule="0 0 1 1 *", input={"log": ["year"]}, enabled=False)
    await api.store.put_item(["users", "ann"], "likes", {"bird": "owl"})
    await store.reconcile(client)


async def read(store, client):
    api = api_of(store, client)
    return {
        "versions": await api.assistants.get_versions(ASSISTANT),
        "threads": await api.threads.search(metadata={"title": "Owls"}),
        "states": await api.threads.get_history(THREAD),
        "runs": await api.runs.list(THREAD),
        "crons": await api.crons.search(),
        "items": (await api.store.search_items(["users"], filter={"bird": "owl"}))["items"],
    }
