"""Picks, from all that a session lists, the conversation that its user had."""

from collections.abc import Collection, Iterable, Sequence

from stepstore.conversations.records import Role
from stepstore.conversations.rows import Mention, RootCheckpoint


def of_head(mentions: Sequence[Mention], checkpoints: Sequence[RootCheckpoint]) -> list[Mention]:
    """Without the branches that a fork has left behind. The newest checkpoint is the head."""
    by_id = {each.id: each for each in checkpoints}
    line: dict[str, RootCheckpoint] = {}
    current = checkpoints[-1] if checkpoints else None
    while current and current.id not in line:
        line[current.id] = current
        current = by_id.get(current.parent_id or "")
    # Older ones than the line's first are not forks, but what pruning has cut off from it.
    left = [each for each in checkpoints if each.id not in line and each.id > min(line)]
    last_left = {each.parent_id: each.written_at for each in left}
    left_ids = {each.id for each in left}

    def is_on_line(mention: Mention) -> bool:
        id = str(mention.checkpoint_id)
        if id not in line or id not in last_left:
            return id not in left_ids
        # Every branch starts with steps from the checkpoint where they part.
        made_it = mention.step_kind in ("input", "update", "carried")
        made_it = made_it and mention.started_at <= line[id].written_at
        return made_it or mention.started_at > last_left[id]

    return list(filter(is_on_line, mentions))


def of_root(mentions: Sequence[Mention], root_nodes: Collection[str]) -> list[Mention]:
    """A subgraph's messages count once its node has passed them on.

    Without a saver, that node's own step is not on record, and all of them count.
    """

    def counts(mention: Mention) -> bool:
        if mention.agent is None or mention.kind == "ran":
            return True
        node = (mention.checkpoint_ns or "").partition("|")[0].partition(":")[0]
        return not mention.parent_call and node not in root_nodes

    return list(filter(counts, mentions))


def conversation_key(keys: Iterable[tuple[str | None, Role]]) -> str | None:
    """`messages` if the user spoke there, or else the first key where the user was answered."""
    roles: dict[str | None, set[Role]] = {}
    for key, role in keys:
        roles.setdefault(key, set()).add(role)
    if "user" in roles.get("messages", ()):
        return "messages"
    return next((key for key, found in roles.items() if found >= {"user", "assistant"}), None)
