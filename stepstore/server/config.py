"""Reads and checks a `langgraph.json`, and the `.env` that it names."""

import difflib
import io
import json
import logging
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from dotenv import dotenv_values
from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from stepstore._util.text import first_line
from stepstore.errors import ConfigurationError

logger = logging.getLogger("stepstore")

_LARGEST_FILE = 1024 * 1024
_BUILD_KEYS = (
    *("$schema", "_INTERNAL_docker_tag", "api_version", "base_image", "dockerfile_lines"),
    *("image_distro", "keep_pkg_tools", "node_version", "pip_config_file", "pip_installer"),
    *("python_version", "source", "ui", "ui_config"),
)


class Section(BaseModel):
    """A null counts as absent. A misspelt key is refused, since it may be that of `auth`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def ignored(cls) -> tuple[str, ...]:
        """The keys that are about features which do not exist here, and ask for none."""
        return ()

    @classmethod
    def refused(cls) -> dict[str, str]:
        """The keys that it would be wrong to ignore, each with what to do in its place."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be an object")
        given = {k: v for k, v in given.items() if v is not None and k not in cls.ignored()}
        for key in given.keys() & cls.refused().keys():
            if given.pop(key):
                raise ValueError(f"has `{key}`, which is not supported. {cls.refused()[key]}")
        for key in given.keys() - cls.model_fields.keys():
            alike = difflib.get_close_matches(key, cls.model_fields, 1)
            fix = f"Write `{alike[0]}`" if alike else "Remove it"
            raise ValueError(f"has the unknown key `{key}`. {fix}")
        return given


class GraphSection(Section):
    path: str
    description: str | None = None


class AuthSection(Section):
    path: str

    @classmethod
    def ignored(cls) -> tuple[str, ...]:
        return "cache", "disable_studio_auth", "openapi"


class SerdeSection(Section):
    allowed_json_modules: list[list[str]] | bool = False
    allowed_msgpack_modules: list[list[str]] | bool = False

    @classmethod
    def refused(cls) -> dict[str, str]:
        return {"pickle_fallback": "Stored data is never executed. Remove it"}


class CheckpointerSection(Section):
    serde: SerdeSection = SerdeSection()

    @classmethod
    def refused(cls) -> dict[str, str]:
        return {
            "path": "Copy its threads with `stepstore import-checkpoints`, and remove it",
            "ttl": "Use `stepstore schedule --prune-older-than`, and remove it",
        }


class StoreSection(Section):
    index: dict[str, Any] | None = None
    ttl: dict[str, Any] | None = None


class CorsSection(Section):
    allow_origins: list[str] = []
    allow_origin_regex: str | None = None
    allow_methods: list[str] = ["*"]
    allow_headers: list[str] = ["*"]
    allow_credentials: bool = True
    expose_headers: list[str] = []
    max_age: int = 600


class HeadersSection(Section):
    includes: list[str] = Field(default=[], validation_alias=AliasChoices("includes", "include"))
    excludes: list[str] = Field(default=[], validation_alias=AliasChoices("excludes", "exclude"))
    # LangGraph's docs have both spellings.
    include: list[str] = []
    exclude: list[str] = []


class HttpSection(Section):
    app: str | None = None
    cors: CorsSection = CorsSection()
    configurable_headers: HeadersSection = HeadersSection()
    mount_prefix: Annotated[str, Field(pattern=r"^(/[^{}]*)?$")] = ""
    middleware_order: Literal["auth_first", "middleware_first"] = "middleware_first"
    enable_custom_route_auth: bool = False
    disable_assistants: bool = False
    disable_meta: bool = False
    disable_runs: bool = False
    disable_store: bool = False
    disable_threads: bool = False
    disable_webhooks: bool = False

    @classmethod
    def ignored(cls) -> tuple[str, ...]:
        return "disable_a2a", "disable_mcp", "disable_ui", "logging_headers"


class WebhookUrlSection(Section):
    allowed_domains: list[str] = []
    allowed_ports: list[int] = []
    require_https: bool = False
    max_url_length: int = 4096
    disable_loopback: bool = False


class WebhooksSection(Section):
    url: WebhookUrlSection = WebhookUrlSection()
    headers: dict[str, str] = {}
    env_prefix: str = "LG_WEBHOOK_"


def _as_graph(given: Any) -> Any:
    return {"path": given} if isinstance(given, str) else given


class AppConfig(Section):
    graphs: Annotated[
        dict[str, Annotated[GraphSection, BeforeValidator(_as_graph)]], Field(min_length=1)
    ]
    dependencies: list[str] = []
    env: str | dict[str, str | int | float | bool] = {}
    auth: AuthSection | None = None
    checkpointer: CheckpointerSection = CheckpointerSection()
    store: StoreSection = StoreSection()
    http: HttpSection = HttpSection()
    webhooks: WebhooksSection = WebhooksSection()

    @classmethod
    def ignored(cls) -> tuple[str, ...]:
        return _BUILD_KEYS

    @classmethod
    def refused(cls) -> dict[str, str]:
        return {
            "encryption": "Set STEPSTORE_DATA_CONVERTER to a payload codec, and remove it",
            "priority": "Remove it",
        }

    @classmethod
    def read(cls, file: Path) -> Self:
        try:
            return cls.model_validate(json.loads(_text_of(file)))
        except ValidationError as error:
            problem = error.errors()[0]
            # Past `env`, a location names the member of a union.
            place = problem["loc"][:1] if problem["loc"][:1] == ("env",) else problem["loc"]
            raise mistake(file, ".".join(map(str, place)), _advice(problem, place)) from None
        except json.JSONDecodeError as error:
            raise ConfigurationError(
                f"{file} is not JSON at line {error.lineno}, column {error.colno}: {error.msg}. "
                "JSON has no comments and no comma after a last item, and a path's \\ is written /."
            ) from None
        except RecursionError:
            raise ConfigurationError(f"{file} is nested too deeply to be an app's.") from None

    def environment(self, file: Path) -> dict[str, str]:
        if not isinstance(self.env, str):
            return {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.env.items()}
        if not (path := beside(file, self.env)).exists():
            logger.info("%s names %s, which does not exist.", file, path)
            return {}
        found = dotenv_values(stream=io.StringIO(_text_of(path), newline=None))
        return {name: value for name, value in found.items() if value is not None}


def mistake(file: Path, key: str, problem: str) -> ConfigurationError:
    return ConfigurationError(f"{file}{f': `{key}`' if key else ''} {problem.rstrip('.')}.")


def beside(file: Path, written: str) -> Path:
    """A path that the file names, also one that was written on Windows."""
    return (file.parent / written.strip().replace("\\", "/")).resolve()


def _advice(problem: Any, place: tuple[Any, ...]) -> str:
    if place == ("env",):
        return 'must be the name of a file, such as ".env", or an object of variables'
    if place == ("graphs",):
        return 'must name at least one graph, as in {"agent": "./agent.py:graph"}'
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return "is missing. Add it"
    return f"is wrong. {problem['msg']}"


def _text_of(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            data = opened.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ConfigurationError(f"{file} has more than {_LARGEST_FILE:,} bytes, the limit.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigurationError(
            f"Cannot read {file}: {error.strerror}. Name the app's langgraph.json, or run this in "
            "its folder."
        ) from None
    except UnicodeDecodeError as error:
        raise ConfigurationError(
            f"Cannot read {file}: {first_line(error)}. Save it as UTF-8."
        ) from None
