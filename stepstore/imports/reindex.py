"""Gives the rows of an earlier release what they lack: words, state keys, agents and tools.

It only adds. The text of messages and the arguments of tool calls stay as they are.
"""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import astuple
from functools import partial

from stepstore._util.text import sql_safe
from stepstore.checkpoints.reader import ThreadReader
from stepstore.checkpoints.records import Query
from stepstore.conversations import repository as conversations
from stepstore.conversations import words
from stepstore.conversations.forms import state_key
from stepstore.conversations.listing import digest, tool_rows
from stepstore.conversations.rows import Author, MessageRow, agent_in
from stepstore.conversations.tool_runs import AGENT_NAME
from stepstore.database import Database, UnitOfWork
from stepstore.errors import VanishedError
from stepstore.history.reads import History
from stepstore.history.records import Step
from stepstore.history.revising import revise_steps
from stepstore.history_sink import repository
from stepstore.history_sink.copy_policy import CopyPolicy, contained, located
from stepstore.history_sink.nodes import node_of
from stepstore.history_sink.rows import AttemptKey, AttemptRow
from stepstore.sessions.records import SessionRef
from stepstore.storage_driver.records import Scope
from stepstore.values.plain import typed_value


class Reindex:
    def __init__(
        self, database: Database, reader: ThreadReader, history: History, policy: CopyPolicy
    ) -> None:
        self._database = database
        self._reader = reader
        self._history = history
        self._policy = policy

    async def run(self, session: SessionRef, scope: Scope) -> None:
        index = partial(self._index, scope, await self._subagents(scope))
        if not await revise_steps(self._database, session, index, only_copies=False):
            raise VanishedError("Its steps kept changing. Run `stepstore backfill` again.")

    async def _subagents(self, scope: Scope) -> dict[str, Author]:
        """The agent and tool call of each subgraph, by its checkpoint namespace.

        Old rows name neither. So a subgraph is taken to have run for a tool call if it ran inside
        a step that answered exactly that one call.
        """
        messages = await self._history.messages(scope.name, namespace=scope.namespace)
        checkpoint_namespaces = {each.checkpoint_ns for each in messages} - {""}
        answers: dict[str | None, list[Author]] = {}
        ns_of_call: dict[str | None, str] = {}
        for each in messages if checkpoint_namespaces else ():
            ns_of_call |= {call.id: each.checkpoint_ns for call in each.tool_calls}
            # An agent that hands over answers a call which it has made itself.
            if each.tool_call_id and ns_of_call.get(each.tool_call_id) == each.checkpoint_ns:
                answers.setdefault(each.step_key, []).append(Author(each.name, each.tool_call_id))
        authors: dict[str, Author] = {}
        async for step in self._history.stream(scope.name, namespace=scope.namespace):
            has_inner = any(f"{step.node}:" in ns for ns in checkpoint_namespaces)
            if not (has_inner and len(answers.get(step.key, ())) == 1):
                continue
            (tool,), node = answers[step.key], node_of("", await self._history.argument(step))
            task = f"{step.node}:{node.task_id if node else step.activity_id}"
            outer = await self._agent_name(scope, step.checkpoint_ns)
            for ns in (each for each in checkpoint_namespaces if task in each):
                name = await self._agent_name(scope, ns)
                agent = name if name and name != outer else tool.agent
                is_direct = agent_in(ns.partition(task)[2]) is None
                if is_direct or ns not in authors:
                    authors[ns] = Author((is_direct and agent) or agent_in(ns), tool.tool_call_id)
        return authors

    async def _agent_name(self, scope: Scope, ns: str) -> str | None:
        page = await self._reader.page(scope.namespace, Query(scope.name, ns, limit=1))
        name = typed_value(page[0].metadata).get(AGENT_NAME) if page else None
        return name if isinstance(name, str) else None

    async def _index(
        self, scope: Scope, authors: Mapping[str, Author], step: Step, key: AttemptKey, version: int
    ) -> bool:
        """False if someone else changed the row first."""
        row = AttemptRow(
            key.run, key.key, key.attempt, scope.id, step.kind, step.status, step.started_at
        )
        row.messages = await conversations.stored_messages(self._database, *astuple(key))
        row.words = await repository.stored_words(self._database, key)
        has_copy = step.delta is not None or row.words is not None
        if step.error and ": " in step.error:
            row.words = words.digests([await self._history.error(step)])
        elif row.messages or (has_copy and str(step.kind) == "resume"):
            is_plain = has_copy and await self._policy.is_plain(scope.namespace)
            exact = await self._history.delta(step)
            with contained():
                self._add_tools_and_words(row, scope, step, exact, is_plain=is_plain)
            if has_copy and not is_plain:
                row.words = row.words or words.digests(
                    map(_searchable_parts, row.messages) if row.messages else [step.delta]
                )
        else:
            return True
        for message in row.messages:
            if not message.parent_call and (author := authors.get(step.checkpoint_ns)):
                message.agent = author.agent and sql_safe(author.agent)
                message.parent_call = digest(scope, author.tool_call_id or "")
        row.delta, row.delta_complete = step.delta, step.delta_complete
        row.error, row.result = step.error, step._location.result
        work = UnitOfWork()
        repository.replace_copy(work, row, version)
        await work.commit(self._database)
        return work.is_true("allowed")

    def _add_tools_and_words(
        self, row: AttemptRow, scope: Scope, step: Step, exact: object, *, is_plain: bool
    ) -> None:
        """Add the providers' tools and, if this process may make a plain copy, the words."""
        for message, found in zip(row.messages, located(row, exact), strict=False):
            places = {tool.place for tool in message.tools}
            tools = tool_rows(scope, found.message, None)
            message.tools += [tool for tool in tools if tool.place not in places]
            if state_key(found.path) == "messages":
                message.state_key = "messages"
        if not is_plain:
            return
        copied = deepcopy(row)
        self._policy.copy_again(copied, exact, was_complete=step.delta_complete)
        row.words = copied.words
        for message, new in zip(row.messages, copied.messages, strict=True):
            message.state_key = message.state_key or new.state_key
            if message.text is not None:
                pairs = zip(message.tools, new.tools, strict=True)
                message.tools = [stored if stored.name else added for stored, added in pairs]


def _searchable_parts(message: MessageRow) -> list[object]:
    return [message.text, [[tool.name, tool.arguments] for tool in message.tools]]
