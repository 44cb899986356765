"""Picks, from all that a session lists, the conversation that its user had."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from stepstore.conversations.records import Role
from stepstore.conversations.rows import Mention, RootCheckpoint


def of_head(
    mentions: Sequence[Mention], checkpoints: Sequence[RootCheckpoint], opened: Collection[str]
) -> list[Mention]:
    """Without the branches that a fork has left behind. The newest checkpoint is the head.

    `opened` are the checkpoints that hold a call's input. Any other input is a Command's update.
    """
    by_id = {each.id: each for each in checkpoints}
    line: dict[str, RootCheckpoint] = {}
    current = checkpoints[-1] if checkpoints else None
    while current and current.id not in line:
        line[current.id] = current
        current = by_id.get(current.parent_id or "")
    # Checkpoints before the branch's first are no forks. Pruning has cut them off from it.
    first = min(line, default="")
    left = {each.id for each in checkpoints if each.id not in line and each.id > first}
    children: dict[str | None, list[RootCheckpoint]] = defaultdict(list)
    for each in checkpoints:
        children[each.parent_id].append(each)
    following = {each.parent_id: each for each in line.values()}

    def is_on_line(mention: Mention) -> bool:
        id, at = str(mention.checkpoint_id), mention.started_at
        if id not in line or len(children[id]) < 2:
            return id not in left
        if mention.step_kind == "input" and (child := following.get(id)):
            # Each later replay applies it again, unless that is given an input in its place.
            return child.id not in opened if id in opened else at <= child.written_at
        if mention.step_kind in ("update", "carried") and at <= line[id].written_at:
            return True  # It made the checkpoint where the branches part.
        # A step from that checkpoint belongs to the child that was written next.
        return (
            next((each for each in children[id] if each.written_at >= at), children[id][-1]).id
            in line
        )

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
