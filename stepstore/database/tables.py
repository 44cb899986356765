"""Every table, grouped by the one package that may write it.

A test checks that the migrations build exactly these. schema.sql also has the views and functions.
"""

from typing import Any

from sqlalchemy import (
    REAL,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Computed,
    DateTime,
    ForeignKey,
    ForeignKeyConstraint,
    Identity,
    Index,
    Integer,
    Interval,
    LargeBinary,
    MetaData,
    Numeric,
    PrimaryKeyConstraint,
    SmallInteger,
    String,
    Table,
    Text,
    Uuid,
    text,
)
from sqlalchemy.dialects.postgresql import ARRAY, JSONB

SCHEMA = "stepstore"
"""Stands for whichever schema a store is given."""
VIEWS = (
    *("sessions", "runs", "steps", "attempts", "node_stats", "token_usage", "storage_usage"),
    "retention_log",
    *("model_calls", "_attempt_call", "_priced_call"),
    *("_attempt_status", "_blob_dependency", "_pin", "_run_summary", "_session_run"),
    *("_session_summary", "_sized_blob"),
    *("messages", "tool_calls", "inputs", "_final_message", "_mention"),
    *("_may_be_waiting", "_open_question"),
    *("graph_runs", "_graph_run_summary"),
    *("_call_figures", "_node_run", "_scope_owner", "_may_have_failed_tool_call"),
    "_passed_on_failure",
)
FUNCTIONS = (
    "_buckets",
    "_folded",
    "_label_terms",
    "_name_buckets",
    "_word_buckets",
)

metadata = MetaData(schema=SCHEMA)

_Time = DateTime(timezone=True)
_SortedText = Text(collation="C")
_GIN: dict[str, Any] = {"postgresql_using": "gin", "postgresql_with": {"fastupdate": "off"}}


def _table(owner: str, name: str, *items: Any) -> Table:
    return Table(name, metadata, *items, info={"owner": owner})


def _required(name: str, *items: Any, default: str | None = None) -> Column[Any]:
    return Column(name, *items, nullable=False, server_default=text(default) if default else None)


def _key(name: str, *items: Any) -> Column[Any]:
    return Column(name, *items, primary_key=True, autoincrement=False)


def _index(*columns: str, where: str | None = None, **options: Any) -> Index:
    return Index(None, *columns, postgresql_where=text(where) if where else None, **options)


def _index_if_set(column: str) -> Index:
    return _index(column, where=f"{column} IS NOT NULL")


def _to_scope(ondelete: str | None = None) -> ForeignKey:
    """A scope that has no blobs yet gets a new id when its key is replaced."""
    return ForeignKey("_scope.id", onupdate="CASCADE", ondelete=ondelete)


compatibility = _table("migrations", "_compatibility", _key("oldest_revision", Text))
version = _table("migrations", "_stepstore_version", _key("version_num", Text))

# storage_driver: blobs and their bodies.

store = _table("storage_driver", "_store", _key("id", Text))
"""One row. Every claim and S3 key names its id."""

scope = _table(
    "storage_driver",
    "_scope",
    _key("id", BigInteger),  # Random, so that a cached id never matches a row with another key.
    Column("digest", Uuid, nullable=False, unique=True),  # Of the namespace and the name.
    _required("key_encoded", Boolean),
    _required("key", LargeBinary),
    _required("namespace", Text),
    _required("name", Text),
    Column("exact_name", LargeBinary),  # Set where Postgres could not hold the name as it is.
    _index("name", postgresql_using="hash"),  # A B-tree could not hold a long name.
    Index("_scope_name_buckets_idx", text(f"{SCHEMA}._name_buckets(name)"), **_GIN),
)
"""A name that owns blobs, and the key of their digests. It is a workflow id or a thread id."""

body_object = _table(
    "storage_driver",
    "_object",
    _key("url", Text),
    _required("scope", BigInteger),
    _required("size", Integer),
    _required("noted_at", _Time, default="clock_timestamp()"),
    Column("in_s3", Boolean, Computed("starts_with(url, 's3://')", persisted=True)),
)
"""A body that is kept outside its blob's row. It is noted before it is written."""

piece = _table(
    "storage_driver",
    "_piece",
    _key("object", Text, ForeignKey("_object.url", ondelete="CASCADE")),
    _key("start", Integer),
    _required("data", LargeBinary),
)
"""The bytes of an object that is not in S3."""

blob = _table(
    "storage_driver",
    "_blob",
    _key("id", Uuid),  # HMAC-SHA256 of the content under the scope's key, cut to 128 bits.
    Column("base", Uuid, ForeignKey("_blob.id")),
    _required("scope", BigInteger, ForeignKey("_scope.id")),
    _required("stored_at", _Time, default="clock_timestamp()"),
    _required("size", Integer),
    _required("version_number", Integer),  # Its place in a chain of versions.
    _required("format", SmallInteger),
    _required("encoded", Boolean),  # The body has passed through the codec.
    Column("body", LargeBinary),
    Column("object", Text, ForeignKey("_object.url")),
    CheckConstraint("(body IS NULL) <> (object IS NULL)"),
    _index("scope"),
    _index_if_set("base"),
    _index_if_set("object"),
)

blob_part = _table(
    "storage_driver",
    "_blob_part",
    _key("blob", Uuid, ForeignKey("_blob.id", ondelete="CASCADE")),
    # Deferred, so that one statement can delete a blob together with its parts.
    _required("part", Uuid, ForeignKey("_blob.id", deferrable=True, initially="DEFERRED")),
    _key("position", Integer),
    _index("part"),
)
"""The blobs that follow `base` in a body's zstd prefix."""

trash = _table(
    "storage_driver",
    "_trash",
    _key("url", Text),
    _required("size", Integer),
    Column("keep_until", _Time),  # Its upload was abandoned, and may yet arrive.
)
"""An S3 object that nothing can point at any more."""

# sessions: namespaces, sessions, runs, and what protects or has removed them.

namespace = _table(
    "sessions",
    "_namespace",
    _key("name", Text),
    _required("in_temporal", Boolean),  # Temporal may hold claims here.
    _required("has_codec", Boolean),
    _required("restricts_copy", Boolean),  # Some writer redacts `delta` or turns it off.
    _required("identities", ARRAY(Text), default="'{}'"),  # Cluster id and UUID of its writers.
    Column("backfilled_at", _Time),  # When `reconcile` last read all its runs.
    Column("compared_at", _Time),  # When a worker last looked for runs that went back in time.
    _required("visitors", ARRAY(Text), default="'{}'"),  # As `identities`, of any client.
    _required("on_cloud", Boolean, default="false"),
    Column("has_export", Boolean),  # Whether a History Export needs the blobs. Null until stated.
    _required("unused", ARRAY(Text), default="'{}'"),  # Kinds of holder, as the user has stated.
)

session = _table(
    "sessions",
    "_session",
    _key("id", BigInteger, _to_scope()),
    _required("active_at", _Time),  # Up to a minute behind.
    Column("loaded_at", _Time),  # By a checkpointer. It has no index, so setting it is cheap.
    Column("cleared_at", _Time),  # When `adelete_thread` last deleted its content.
    _required("namespace", Text),
    _required("labels", JSONB, default="'{}'"),
    _required("label_sources", JSONB, default="'{}'"),  # A LabelSource for each key.
    _required("participants", JSONB, default="'[]'"),  # Each later user or tenant, as {key: value}.
    Column("unread_before", _Time),  # `backfill` has yet to list the messages from before then.
    _required("needs_backfill", Boolean, default="false"),  # An earlier release has written to it.
    Column("changed_at", _Time),  # When its labels last changed. A trigger sets it.
    _index("namespace", "active_at", "id"),
    _index_if_set("changed_at"),
    Index("_session_needs_backfill", "namespace", postgresql_where=text("needs_backfill")),
    _index("labels", postgresql_ops={"labels": "jsonb_path_ops"}, **_GIN),
    Index(
        "_session_label_buckets_idx",
        text(f"{SCHEMA}._buckets({SCHEMA}._label_terms(labels))"),
        postgresql_where=text("labels <> '{}'"),
        **_GIN,
    ),
)
"""A thread, or a workflow that has steps and no thread. Its name is its scope's."""

other_store = _table(
    "sessions",
    "_other_store",
    _key("session", BigInteger, _to_scope("CASCADE")),
    _key("class_name", Text),
)
"""A LangGraph Store, other than `store.memories()`, that a session's graph ran with."""

pruned_label = _table(
    "sessions",
    "_pruned_label",
    _key("session", BigInteger, _to_scope("CASCADE")),
    _required("labels", JSONB),
    _required("label_sources", JSONB),
    _required("participants", JSONB, default="'[]'"),
    _index("labels", postgresql_ops={"labels": "jsonb_path_ops"}, **_GIN),
)
"""The labels of a pruned session, so that erase can find its blobs and workflows."""

run = _table(
    "sessions",
    "_run",
    _key("id", Uuid),
    _required("session", BigInteger, _to_scope()),  # The first that it served.
    Column("workflow", BigInteger, _to_scope()),
    _required("started_at", _Time),
    Column("closed_at", _Time),
    Column("reconciled_at", _Time),
    Column("due_at", _Time),  # When to read its history next. Null once that is final.
    Column("leased_until", _Time),
    _required("reconciled_event", BigInteger, default="0"),
    _required("resume_event", BigInteger, default="1"),  # The oldest event that is still needed.
    _required("passes", Integer, default="0"),  # How often the reconciler has settled its rows.
    _required("all_activities", Boolean),
    _required("status", Text, default="'running'"),
    Column("workflow_type", Text),
    Column("reconciled_event_at", _Time),  # Another time there means that the history went back.
    # It has so far only loaded threads, and `session` is its own workflow's scope.
    _required("only_loaded", Boolean, default="false"),
    Column("error", Text),  # Why it failed, or why its workflow task is failing.
    # It closed with an interrupt unanswered, which only its steps record.
    _required("left_question", Boolean, default="false"),
    Index("_run_left_question", "session", postgresql_where=text("left_question")),
    _index("session"),
    _index("workflow"),
    _index_if_set("due_at"),
    # The views' `run_id`.
    Index("_run_id_text", text("(CASE WHEN workflow IS NOT NULL THEN CAST(id AS text) END)")),
)
"""A workflow run. A session's steps from outside Temporal share one row, with no workflow."""

stepless_run = _table(
    "sessions",
    "_stepless_run",
    _key("id", Uuid),
    _required("seen_at", _Time, default="now()"),
    _required("closed", Boolean),
)
"""A run in which `reconcile` found no step. An open one is read again only once it has closed."""

session_reader = _table(
    "sessions",
    "_session_reader",
    _key("session", Uuid),  # The digest, since a thread can be loaded before it has a scope.
    _key("workflow", BigInteger, _to_scope("CASCADE")),
    _index("workflow"),
)
"""A workflow that has received a session's content, whether or not it ran any of its steps."""

pruned_workflow = _table(
    "sessions",
    "_pruned_workflow",
    _key("session", BigInteger, _to_scope("CASCADE")),
    _key("workflow", BigInteger, _to_scope("CASCADE")),
    _index("workflow"),
)
"""The workflows of a pruned session, so that erase can find them and their blobs."""

hold = _table(
    "sessions",
    "_hold",
    _key("session", BigInteger, _to_scope()),
    _required("placed_at", _Time, default="now()"),
    Column("reason", Text),
)

tombstone = _table("sessions", "_tombstone", _key("digest", Uuid), _required("removed_at", _Time))
"""A session that was pruned or erased. Work that began earlier may not bring it back."""

# history_sink: steps.

attempt = _table(
    "history_sink",
    "_attempt",
    _key("run", Uuid, ForeignKey("_run.id", ondelete="CASCADE")),
    Column("input", Uuid, ForeignKey("_blob.id")),
    Column("result", Uuid, ForeignKey("_blob.id")),  # Null where `delta` or `error` is exact.
    Column("checkpoint_id", Uuid),
    Column("inherited_from", Uuid),
    _required("session", BigInteger, _to_scope()),
    _required("started_at", _Time),
    Column("ended_at", _Time),
    _key("attempt", Integer),
    _required("pass", Integer),  # The row is settled once this is below its run's `passes`.
    Column("step", Integer),
    Column("write_sequence", Integer),
    _required("rejected", Boolean, default="false"),  # Temporal accepted another attempt.
    _required("delta_complete", Boolean),
    _key("key", _SortedText),  # The activity id, then chr(31) and a time if the id may be reused.
    _required("kind", Text),
    _required("status", Text),
    Column("graph", Text),
    Column("node", Text),
    Column("path", _SortedText),
    Column("checkpoint_ns", Text),
    Column("error", Text),
    Column("codec_context", JSONB),
    Column("usage", JSONB),  # Only in rows from revision 0001, for `attempts.tokens`.
    Column("delta", JSONB),
    Column("words", ARRAY(Integer)),  # For search. conversations/words.py makes these digests.
    Column("graph_run", Uuid),
    _required("changed_at", _Time, default="clock_timestamp()"),  # A trigger renews it.
    # When its graph loaded the thread. `leave_out_deleted_content` reads it, and stores null.
    Column("loaded_at", _Time),
    Column("agent", Text),  # Its subgraph or subagent. Rows from before revision 0003 have none.
    Column("details", Uuid, ForeignKey("_blob.id")),  # Its system prompts and its tools' names.
    PrimaryKeyConstraint("run", "key", "attempt"),
    _index("changed_at", postgresql_using="brin", postgresql_with={"autosummarize": "on"}),
    _index("session"),
    _index("started_at"),
    _index_if_set("input"),
    _index_if_set("result"),
    _index_if_set("details"),
    Index(
        "_attempt_word_buckets_idx",
        text(f"{SCHEMA}._word_buckets(words)"),
        postgresql_where=text("words IS NOT NULL"),
        **_GIN,
    ),
)
"""One attempt at one step. An attempt writes only its own row, so none can overwrite another.

A row of an InputKind is no step. It holds what a graph was given, and is kept like a step's row.
"""

input_value = _table(
    "history_sink",
    "_input_value",
    _key("input", Uuid, ForeignKey("_blob.id", ondelete="CASCADE")),
    _key("blob", Uuid, ForeignKey("_blob.id", ondelete="CASCADE")),
    _index("blob"),
)
"""The values that a step's input names, under `store.graphs`. The step pins them with it."""

# conversations: messages and tool calls. Their digests are keyed by their session's scope.

message = _table(
    "conversations",
    "_message",
    _key("run", Uuid),
    _required("fingerprint", BigInteger),  # A digest of its role, its text and its tool calls.
    _required("identity", BigInteger),  # The same in every mention of one message.
    Column("id", BigInteger),  # A digest of its id.
    Column("parent_call", BigInteger),  # A digest of the id of the call that it ran under.
    _key("attempt", Integer),
    _key("number", Integer),
    _required("in_task", Boolean),  # Its step is a task of the Functional API.
    _required("is_linkable", Boolean, default="false"),  # Another step may have it too.
    Column("text_complete", Boolean),
    _key("key", _SortedText),
    # `said` by a step or an input; only `seen` in a state; a `repeat` of an earlier mention; one
    # of its calls as it `ran`; or `withdrawn` before the user could answer it.
    _required("kind", Text),
    _required("role", Text),
    Column("place", Text),  # In its step's exact value. conversations/listing.py reads it.
    Column("agent", Text),
    # The rest is content, except for the state key `messages`.
    Column("state_key", Text),
    Column("copy_path", Text),  # Where its step's `delta` has it, if exactly.
    Column("message_id", Text),
    Column("name", Text),
    Column("tool_call_id", Text),
    Column("text", Text),  # Null and yet complete where it is the `content` at `copy_path`.
    PrimaryKeyConstraint("run", "key", "attempt", "number"),
    ForeignKeyConstraint(
        ["run", "key", "attempt"],
        ["_attempt.run", "_attempt.key", "_attempt.attempt"],
        ondelete="CASCADE",
    ),
    _index("fingerprint", where="is_linkable"),
)
"""One mention of a message, by a step or an input. It shares the fate of that row."""

tool_call = _table(
    "conversations",
    "_tool_call",
    _key("run", Uuid),
    _required("call", BigInteger),  # A digest of the call's id or, without one, of its name.
    Column("duration", Interval),  # The tool's own, where it was observed.
    _key("attempt", Integer),
    _key("number", Integer),
    _key("place", Integer),
    Column("failed", Boolean),
    _key("key", _SortedText),
    _required("kind", Text),  # `call` or `result`.
    Column("tool_call_id", Text),
    Column("name", Text),
    Column("arguments", JSONB),
    PrimaryKeyConstraint("run", "key", "attempt", "number", "place"),
    _index("run", "key", "attempt", where="failed"),
    ForeignKeyConstraint(
        ["run", "key", "attempt", "number"],
        ["_message.run", "_message.key", "_message.attempt", "_message.number"],
        ondelete="CASCADE",
    ),
)
"""A call that a message makes, or a result that it brings."""

# usage: model calls and their prices.

model_call = _table(
    "usage",
    "_model_call",
    _key("mark", BigInteger),  # A keyed digest of the response's id, or else of its place.
    Column("session", BigInteger, ForeignKey("_session.id", onupdate="CASCADE")),
    _required("called_at", _Time),
    Column("input_tokens", BigInteger),  # Null if the provider did not say.
    Column("output_tokens", BigInteger),
    Column("cache_read_tokens", BigInteger),  # Null for none, which takes no space.
    Column("cache_write_tokens", BigInteger),
    Column("cache_write_1h_tokens", BigInteger),
    Column("output_reasoning_tokens", BigInteger),
    Column("calls", BigInteger),  # Null for one.
    _key("nonce", Integer),  # Above 0 for a call that was watched, which is always a new one.
    Column("attempt", Integer),  # Null outside an activity.
    Column("run", Uuid),  # No foreign key: what was billed stays when a history is undone.
    Column("failed", Boolean),  # Whether its attempt raised. Null until that has ended.
    Column("key", _SortedText),
    Column("graph", Text),
    Column("node", Text),
    Column("namespace", Text),  # Only where there is no session.
    Column("model", Text),
    Column("provider", Text),
    Column("service_tier", Text),
    Column("list_cost", Numeric),  # In US dollars.
    Column("graph_run", Uuid),
    Column("other_counts", JSONB),  # Such as audio tokens and web searches, for a later price.
    Column("tool_uses", BigInteger),  # Of the hosted tools that are billed. Null for none.
    Column("tool_list_cost", Numeric),  # Their share of the list cost, if they all have a price.
    Column("agent", Text),
    _index("session", "run", "key"),
    _index_if_set("graph_run"),
    _index("called_at"),
    Index("_model_call_day_idx", text("CAST(timezone('UTC', called_at) AS date)")),
)
"""One request to a model. A row with no session is a day's total from removed sessions."""

price_currency = _table("usage", "_price_currency", Column("code", String(3)))
"""That of `model_prices`. Null is unknown, and no row means US dollars."""

model_prices = _table(
    "usage",
    "model_prices",
    _key("model", Text),
    _required("input_per_million", Numeric),
    _required("output_per_million", Numeric),
    Column("cached_input_per_million", Numeric),
    Column("cache_write_per_million", Numeric),
    Column("cache_write_1h_per_million", Numeric),
    Column("per_tool_use", Numeric),
)
"""Users fill this one."""

# graph_runs: each call of a graph, and who may write for it.

graph_run = _table(
    "graph_runs",
    "_graph_run",
    _key("id", Uuid),  # Also that of its stream.
    _required("version", Uuid),  # Random. Each commit of its loop names the last, and sets another.
    Column("workflow_run", Uuid),  # The Temporal run that worked on it last.
    Column("input", Uuid, ForeignKey("_blob.id")),
    Column("output", Uuid, ForeignKey("_blob.id")),  # What it returned or raised.
    _required(
        "session", BigInteger, ForeignKey("_session.id", onupdate="CASCADE", ondelete="CASCADE")
    ),
    Column("position", BigInteger, Identity(always=True), nullable=False),  # The order of arrival.
    _required("created_at", _Time, default="now()"),
    Column("started_at", _Time),
    Column("ended_at", _Time),
    Column("stop_at", _Time),
    Column("check_at", _Time),  # When to see next whether its workflow is still there.
    Column("advanced_at", _Time),  # When Temporal started the task that last ran its loop.
    _required("keep", Interval),  # How long its chunks are kept after its end.
    _required("losses", Integer, default="0"),  # Attempts at the whole run since a node last ended.
    _required("has_turn", Boolean),  # It has its thread.
    _required("is_asking", Boolean, default="false"),  # It has streamed an interrupt.
    _required("is_cleared", Boolean, default="false"),  # Its content was deleted with its thread's.
    _required("name", Text),  # The run id that users see.
    _required("graph", Text),
    _required("method", Text),
    _required("status", Text, default="'queued'"),
    Column("stop", Text),  # The status that it has been told to end with.
    Column("own_ns", Text),  # A call without a thread has this checkpoint namespace, and no queue.
    _required("workflow_id", Text),
    Column("task_queue", Text),  # Null where a workflow of the user's has called it.
    Column("checkpoint_id", Text),  # Its last one in the root graph.
    Column("error", Text),
    _required("streamed", JSONB),
    # These two pass through the codec, and are cleared when it ends.
    Column("request", LargeBinary),  # The call's config and context, which may hold secrets.
    Column("state", LargeBinary),  # Where its loops stand.
    Index("_graph_run_name", "session", "name", unique=True),
    _index("session", "position"),
    Index("_graph_run_open", "session", "position", postgresql_where=text("ended_at IS NULL")),
    Index(
        "_graph_run_turn",
        "session",
        unique=True,
        postgresql_where=text("has_turn AND own_ns IS NULL"),
    ),
    _index_if_set("check_at"),
    _index_if_set("input"),
    _index_if_set("output"),
)
"""One call of a graph that runs it or updates its state."""

task_fence = _table(
    "graph_runs",
    "_task_fence",
    _key("run", Uuid, ForeignKey("_graph_run.id", ondelete="CASCADE")),
    _key("task", Uuid),
    _required("started_at", _Time),
)
"""An attempt at a task that started before this time may write no checkpoint and no chunk."""

graph_read = _table(
    "graph_runs",
    "_graph_read",
    _key("id", Uuid),
    _required("expires_at", _Time),
    _required("request", LargeBinary),
)
"""The config of a remote `aget_state`, for as long as that takes."""

child_session = _table(
    "graph_runs",
    "_child_session",
    _key("session", BigInteger, _to_scope("CASCADE")),
    _required("parent", Uuid),  # The digest, since another saver may keep the parent's thread.
    _index("parent"),
)
"""The thread of a remote graph that a node has called like a subgraph."""

# api_rows: what the Agent Server's API keeps besides sessions. Each `document` is JSON, through the
# codec. `terms` are keyed digests of its metadata, by which SQL filters it.


def _terms_index(table: str) -> Index:
    return Index(f"{table}_buckets_idx", text(f"{SCHEMA}._buckets(terms)"), **_GIN)


def _to_api_thread() -> ForeignKey:
    return ForeignKey("_api_thread.session", onupdate="CASCADE", ondelete="CASCADE")


api_key = _table(
    "api_rows",
    "_api_key",
    _key("namespace", Text),
    _required("created_at", _Time, default="now()"),
    _required("document", LargeBinary),
)
"""The key of a namespace's terms."""

api_thread = _table(
    "api_rows",
    "_api_thread",
    _key("session", BigInteger, ForeignKey("_session.id", onupdate="CASCADE", ondelete="CASCADE")),
    _required("id", Uuid),
    _required("created_at", _Time, default="now()"),
    _required("updated_at", _Time, default="now()"),
    _required("is_temporary", Boolean),  # It was made for one run, and is deleted after that.
    _required("namespace", Text),
    _required("terms", ARRAY(Text)),
    Column("document", LargeBinary),  # Null once it is deleted. Its id may then be used again.
    _index("namespace", "id", unique=True),
    Index(
        "_api_thread_listed",
        "namespace",
        "updated_at",
        postgresql_where=text("document IS NOT NULL"),
    ),
    _terms_index("_api_thread"),
)

api_run = _table(
    "api_rows",
    "_api_run",
    _key("id", Uuid),  # Also that of its graph run, which a delayed one gets when it is due.
    _required("assistant", Uuid),
    _required("session", BigInteger, _to_api_thread()),
    _required("created_at", _Time, default="now()"),
    Column("due_at", _Time),  # The earliest time for its next chore.
    _required("tries", Integer, default="0"),  # At that chore.
    _required("graph", Text),
    _required("chores", ARRAY(Text)),  # Those left of "start", "webhook" and "delete".
    Column("outcome", Text),  # The status of a delayed run that ended before it could start.
    _required("document", LargeBinary),
    Column("call", LargeBinary),  # A delayed run's input, config and context, until it starts.
    _index("session", "created_at"),
    Index("_api_run_delayed", "session", postgresql_where=text("call IS NOT NULL")),
    _index_if_set("due_at"),
)

api_assistant = _table(
    "api_rows",
    "_api_assistant",
    _key("namespace", Text),
    _key("id", Uuid),
    Column("made_by", Uuid),  # The digest of a user.
    _required("created_at", _Time, default="now()"),
    _required("updated_at", _Time, default="now()"),
    _required("version", Integer),  # The one in use, whose metadata `terms` is of.
    _required("terms", ARRAY(Text)),
    _terms_index("_api_assistant"),
)

api_assistant_version = _table(
    "api_rows",
    "_api_assistant_version",
    _key("namespace", Text),
    _key("id", Uuid),
    _key("version", Integer),
    _required("created_at", _Time, default="now()"),
    _required("document", LargeBinary),
    ForeignKeyConstraint(
        ["namespace", "id"], ["_api_assistant.namespace", "_api_assistant.id"], ondelete="CASCADE"
    ),
)

api_cron = _table(
    "api_rows",
    "_api_cron",
    _key("id", Uuid),
    _required("assistant", Uuid),
    Column("thread", Uuid),  # Null if each run has a new thread.
    Column("runs_as", Uuid),  # The digest of a user.
    Column("session", BigInteger, _to_api_thread()),
    _required("created_at", _Time, default="now()"),
    _required("updated_at", _Time, default="now()"),
    Column("next_at", _Time),  # Null once it is past its end.
    Column("end_time", _Time),
    _required("is_enabled", Boolean),
    _required("namespace", Text),
    _required("graph", Text),
    _required("terms", ARRAY(Text)),
    _required("document", LargeBinary),
    _index("next_at", where="is_enabled"),
    _index_if_set("session"),
)

# streams: the chunks of graph runs.

stream = _table(
    "streams",
    "_stream",
    _key("id", Uuid),
    Column("run", Uuid, ForeignKey("_run.id", ondelete="CASCADE")),  # Only from revision 0002.
    _required("session", BigInteger, _to_scope("CASCADE")),
    _required("keep", Interval),  # How long after its run's end.
    _required("length", Integer, default="0"),
    _index("run"),
    _index("session"),
)

stream_batch = _table(
    "streams",
    "_stream_batch",
    _key("stream", Uuid, ForeignKey("_stream.id", ondelete="CASCADE")),
    _required("blob", Uuid, ForeignKey("_blob.id")),
    _key("position", Integer),
    Column("id", Uuid),  # Random, so that a statement which is sent again adds nothing.
    _index("id", where="id IS NOT NULL", unique=True),
    _index("blob"),
)

# checkpoints: threads, the fence and recorded calls.

checkpoint = _table(
    "checkpoints",
    "_checkpoint",
    _key("ref", Uuid),  # A digest of the session, `ns` and `id`.
    _required("document", Uuid, ForeignKey("_blob.id")),
    Column("run", Uuid),  # The workflow run that wrote it.
    Column("metadata_run", Uuid),  # A digest of the `run_id` in its metadata.
    Column("graph_run", Uuid),
    _required("session", BigInteger, ForeignKey("_scope.id")),
    _required("written_at", _Time),
    Column("write_sequence", Integer),
    _required("ancestors_needed", Integer),  # To rebuild its DeltaChannels. -1 if pruned away.
    _required("ns", _SortedText),
    _required("id", _SortedText),
    Column("parent_id", _SortedText),
    _index("session", "ns", "id"),
    _index("document"),
    _index_if_set("run"),
    _index_if_set("metadata_run"),
)

checkpoint_value = _table(
    "checkpoints",
    "_checkpoint_value",
    _key("checkpoint", Uuid, ForeignKey("_checkpoint.ref", ondelete="CASCADE")),
    _key("blob", Uuid, ForeignKey("_blob.id")),
    _index("blob"),
)
"""Pins the channel values that are too large to sit in a checkpoint's document."""

checkpoint_write = _table(
    "checkpoints",
    "_checkpoint_write",
    _key("checkpoint", Uuid),
    _required("blob", Uuid, ForeignKey("_blob.id")),
    Column("run", Uuid),
    _key("session", BigInteger, ForeignKey("_scope.id")),
    Column("position", BigInteger, Identity(always=True), primary_key=True),
    Column("write_sequence", Integer),
    Column("graph_run", Uuid),
    PrimaryKeyConstraint("session", "checkpoint", "position"),
    _index("blob"),
    _index_if_set("run"),
)
"""One call of put_writes. It can arrive before its checkpoint. Rows are only added, and merged on
reading, so that undoing a repeated workflow task is a plain delete."""

thread = _table(
    "checkpoints",
    "_thread",
    _key("session", BigInteger, ForeignKey("_session.id", onupdate="CASCADE", ondelete="CASCADE")),
    _required("changed_at", _Time),  # Outside Temporal, a running graph renews it.
    Column("run", Uuid),  # The workflow run that set the status.
    Column("write_sequence", Integer),
    _required("status", Text),
    _required("next_nodes", ARRAY(Text)),  # Those that a waiting or idle thread would run.
    Column("error", Text),
    # Each time that a graph outside Temporal failed or was cancelled: [time, status, error's type].
    Column("early_ends", JSONB),
    _index_if_set("run"),
    _index("session", where="status = 'waiting'"),
)
"""The status that a graph or an update_state last gave a thread. Revision 0001 kept none."""

fence = _table(
    "checkpoints",
    "_fence",
    _key("run", Uuid, ForeignKey("_run.id", ondelete="CASCADE")),
    Column("previous_run", Uuid),  # The run that it continues or retries.
    Column("original_run", Uuid),  # Its own id or, after a reset, that of the run that was reset.
    _required("task", BigInteger),
    Column("task_at", _Time),  # When Temporal started that task. Infinity if the run is lost.
    _required("write_sequence", Integer),
    _index_if_set("previous_run"),
)
"""A run's last checkpoint write, and the workflow task that made it."""

call = _table(
    "checkpoints",
    "_call",
    _key("run", Uuid, ForeignKey("_run.id", ondelete="CASCADE")),
    _key("name", Uuid),
    _required("blob", Uuid, ForeignKey("_blob.id")),
    # Set for a LangGraph task's call, since a later run can resume the task.
    Column("session", BigInteger, _to_scope("CASCADE")),
    Column("checkpoint", _SortedText),  # The root graph's checkpoint that the task started from.
    _index("blob"),
    _index("session", "name", where="session IS NOT NULL"),
)
"""A result that `once` recorded."""

call_lease = _table(
    "checkpoints",
    "_call_lease",
    _key("session", BigInteger, _to_scope("CASCADE")),
    _key("name", Uuid),
    _required("owner", Uuid),
    _required("expires_at", _Time),
)
"""A call that `once` is making now. Another attempt waits for its result."""

# memories: the items of the LangGraph Store.

memory = _table(
    "memories",
    "_memory",
    _key("id", Uuid),  # A digest of the namespace, the path and the key.
    _required("created_at", _Time),
    _required("updated_at", _Time),
    Column("expires_at", _Time),
    Column("ttl", Interval),
    _required("vector_count", Integer),
    _required("path_digest", LargeBinary),
    _required("namespace", Text),
    _required("path", ARRAY(_SortedText)),  # What LangGraph calls the item's namespace.
    _required("key", Text),
    _required("body", LargeBinary),  # The exact JSON, through the codec if there is one.
    Column("plain_copy", JSONB),  # For filters. Null where it would bypass the codec.
    Column("encoded_vectors", LargeBinary),  # The embeddings of an item without a plain copy.
    _index("path_digest"),
    Index("_memory_without_copy", "path_digest", postgresql_where=text("plain_copy IS NULL")),
    _index_if_set("expires_at"),
)

memory_vector = _table(
    "memories",
    "_memory_vector",
    _key("memory", Uuid, ForeignKey("_memory.id", ondelete="CASCADE")),
    _key("position", Integer),
    _required("dims", Integer),
    _required("embedding", ARRAY(REAL)),
)

memory_writer = _table(
    "memories",
    "_memory_writer",
    _key("memory", Uuid, ForeignKey("_memory.id", ondelete="CASCADE")),
    _key("writer", Uuid),  # The digest of a session, or of a user who wrote outside any.
    Column("session", BigInteger, _to_scope()),
    _index("writer"),
    _index_if_set("session"),
)

# web: the viewer.

sign_out = _table("web", "_sign_out", _key("id", Uuid), _required("expires_at", _Time))
"""A sign-in that has been ended, until its cookie would have expired by itself."""

# retention: what Temporal holds, the lease and the log.

holder = _table(
    "retention",
    "_holder",
    _key("id", Uuid),
    _required("namespace", Text),
    _required("kind", Text),
    _required("name_digest", Uuid),
    Column(
        "name", LargeBinary
    ),  # Kept only while it holds claims, so that an erased id stays gone.
    _required("run_id", Text),
    Column("schedule", Uuid),  # The holder that started it.
    _required("status", Text),
    Column("closed_at", _Time),
    _required("read_event", BigInteger),
    Column("read_event_stamp", Text),  # Tells that event from one with its id after a restore.
    _required("is_idle", Boolean, default="false"),  # It had no pending activity or operation.
    _index("name_digest"),
    _index_if_set("schedule"),
)
"""Something in Temporal that can hold claims: a run, a schedule or a standalone activity."""

mark = _table(
    "retention",
    "_mark",
    _key("holder", Uuid, ForeignKey("_holder.id", ondelete="CASCADE")),
    _key("blob", Uuid),
    _index("blob"),
)
"""A claim that was found in a holder."""

unneeded = _table(
    "retention",
    "_unneeded",
    _key("blob", Uuid, ForeignKey("_blob.id", ondelete="CASCADE")),
    _required("stored_at", _Time),  # The blob's, then. Storing it again voids this row.
    _required("found_at", _Time),
)
"""A blob that an error-free sweep found neither marked nor pinned."""

lease = _table(
    "retention",
    "_lease",
    _key("name", Text),
    _required("owner", Uuid),
    _required("expires_at", _Time),
)
"""Keeps sweeps apart. It is a row, since session locks do not survive a transaction pooler."""

log = _table(
    "retention",
    "_log",
    _key("id", Uuid),
    _required("started_at", _Time, default="clock_timestamp()"),
    Column("ended_at", _Time),
    _required("role", Text, default="CURRENT_USER"),
    _required("action", Text),
    _required("outcome", Text, default="'started'"),
    Column("details", JSONB),
)

log_key = _table(
    "retention",
    "_log_key",
    Column("only_row", Boolean, primary_key=True, server_default=text("true")),
    _required(
        "key", LargeBinary, default="(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()))"
    ),
    CheckConstraint("only_row"),
)
"""The key of the digests in `retention_log`. It is made with the log's first row, so that stores
cloned from one empty template do not share it."""
