"""The deployment YAML."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from tokenlane.apis.settings import ApiSettings
from tokenlane.named_templates import is_named
from tokenlane.overrides import Override
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import Task
from tokenlane.pipeline.processor import Options
from tokenlane.pipeline.registry import blaming
from tokenlane.pipeline.sizes import parse_size
from tokenlane.yaml_file import read_yaml

KEYS_VARIABLE = "TOKENLANE_API_KEY"
_FIXED_IN_SERVER = ("host", "port", "workers", "tracing")

Name = Annotated[str, Meta(min_length=1)]
# A step is a name, or a mapping from one name to its options.
Chain = list[str | Annotated[dict[str, dict[str, Any] | None], Meta(min_length=1, max_length=1)]]


class ServerConfig(ApiSettings, frozen=True):
    host: Name = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    workers: Annotated[int, Meta(ge=1, le=256)] = 1


class StoreConfig(Options, frozen=True):
    url: Name | None = None
    max_age_days: Annotated[float, Meta(gt=0)] = 30
    max_size: int | str = "1GiB"
    max_files_size: int | str = "4GiB"  # for each API key
    encryption_key: Annotated[str, Meta(min_length=32)] | None = None

    def max_bytes(self) -> int:
        return parse_size(self.max_size, "store.max_size")

    def max_files_bytes(self) -> int:
        return parse_size(self.max_files_size, "store.max_files_size")


class InputChains(Options, frozen=True):
    chat: Chain | None = None
    completion: Chain | Literal[False] | None = None  # False: no raw prompts
    embedding: Chain | None = None


class ModelConfig(Options, frozen=True):
    source: Name
    revision: Name | None = None  # on the hub: a branch, a tag or a commit
    name: Name | None = None
    chat_template: Name | None = None  # a file, or the name of one of ours
    context_length: Annotated[int, Meta(ge=2)] | None = None
    task: Task | None = None
    images: bool = True
    trust_remote_code: bool = False
    adapters: dict[Name, Name | None] = {}  # sources by served name; a remote engine has its own
    executor: dict[str, Any] = {}
    middleware: Chain = []  # The first is outermost.
    input: InputChains = field(default_factory=InputChains)
    output: Chain | None = None

    @property
    def is_local(self) -> bool:
        return bool(self.executor.get("kind", "local") == "local")


class PreprocessConfig(Options, frozen=True):
    workers: Annotated[int, Meta(ge=0, le=256)] = 0  # 0: threads


class Deployment(Options, frozen=True):
    """The whole file. Its fields, and those of its parts, are the keys that operators write."""

    server: ServerConfig = field(default_factory=ServerConfig)
    store: StoreConfig = field(default_factory=StoreConfig)
    preprocess: PreprocessConfig = field(default_factory=PreprocessConfig)
    models: list[ModelConfig] = []


def load_deployment(
    file: Path | None,
    model: str | None = None,
    overrides: Sequence[Override] = (),
    api_keys: Sequence[str] = (),
) -> Deployment:
    """The file, with the command line on top. Every model in the result has a name."""
    deployment = Deployment() if file is None else _read(file)
    if model is not None and not deployment.models:
        deployment = replace(deployment, models=[ModelConfig(source=model, name=model)])
    left_out = {
        index
        for index, entry in enumerate(deployment.models)
        if model not in (None, entry.name, entry.source)
    }
    if left_out and len(left_out) == len(deployment.models):
        raise ConfigError(f"{file} lists its own models, and `{model}` is not among them")
    for override in overrides:
        for within in _places(override, deployment, left_out):
            deployment = override.apply(deployment, within)
    models = [
        replace(entry, name=entry.name or entry.source)
        for index, entry in enumerate(deployment.models)
        if index not in left_out
    ]
    if not models:
        raise ConfigError("name a MODEL, or give a deployment file that lists `models` with -c")
    listed = [name for x in deployment.models for name in (x.name or x.source, *x.adapters)]
    deployment = replace(_with_keys(deployment, api_keys), models=models)
    with blaming(str(file)) if file and not overrides else nullcontext():
        _validate_keys(deployment.server, listed)
        _validate(deployment)
    return deployment


def as_successor(new: Deployment, running: Deployment) -> tuple[Deployment, list[str]]:
    """With the running one's values wherever only a restart can change them, and those keys."""
    fixed = {key: getattr(running.server, key) for key in _FIXED_IN_SERVER}
    kept = [f"server.{key}" for key, value in fixed.items() if getattr(new.server, key) != value]
    kept += ["store"] if new.store != running.store else []
    _validate(new := replace(new, server=replace(new.server, **fixed), store=running.store))
    return new, kept


def _places(override: Override, deployment: Deployment, left_out: set[int]) -> list[list[str]]:
    """A model's key, named alone, is set in every model that is served."""
    if override.path[0] not in ModelConfig.__struct_fields__:
        return [[]]
    served = [index for index in range(len(deployment.models)) if index not in left_out]
    if override.path == ("executor", "device"):
        served = [index for index in served if deployment.models[index].is_local] or served
    return [["models", str(index)] for index in served]


def _with_keys(deployment: Deployment, given: Sequence[str]) -> Deployment:
    """Keys from all three places are valid together."""
    listed = msgspec.to_builtins(deployment.server.api_keys)
    keys = [*listed, *given, *os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()]
    if KEYS_VARIABLE in os.environ and not keys:
        raise ConfigError(f"{KEYS_VARIABLE} is set but empty; unset it to serve without a key")
    flag = "--api-key" if given else KEYS_VARIABLE
    return Override(flag, ("server", "api_keys"), (keys,)).apply(deployment)


def _validate(deployment: Deployment) -> None:
    """What types cannot say. A fault must show in `check` too."""
    names = [name for entry in deployment.models for name in (entry.name, *entry.adapters)]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"two models are called `{repeated}`; give each its own `name`")
    for entry in deployment.models:
        if deployment.server.workers > 1 and entry.is_local:
            raise ConfigError(
                "`server.workers` needs remote executors: each worker would load its own "
                f"copy of `{entry.name}`. For heavy input chains, set `preprocess.workers`"
            )
    deployment.store.max_bytes()
    deployment.store.max_files_bytes()
    deployment.server.limits.body_bytes()
    deployment.server.limits.file_bytes()
    _anchor_store(deployment.store, Path())


def _validate_keys(server: ServerConfig, models: Sequence[str]) -> None:
    named = [key for key in server.api_keys if not isinstance(key, str)]
    by_key, by_name = {key.key: key for key in named}, {key.name: key for key in named}
    for key in named:
        if (other := by_key[key.key]).name != key.name:
            raise ConfigError(f"`{key.name}` and `{other.name}` have the same API key")
        if replace(by_name[key.name], key=key.key) != key:
            raise ConfigError(
                f"the keys named `{key.name}` need the same models, weight and limits"
            )
        if unknown := [name for name in key.models or () if name not in models]:
            raise ConfigError(
                f"the key `{key.name}` lists `{unknown[0]}`, which is no model's name"
            )


def _read(file: Path) -> Deployment:
    deployment = read_yaml(file, Deployment)
    models = [_anchor(entry, file.parent) for entry in deployment.models]
    with blaming(str(file)):
        return replace(
            deployment, models=models, store=_anchor_store(deployment.store, file.parent)
        )


def _anchor_store(store: StoreConfig, base: Path) -> StoreConfig:
    if store.url is None:
        return store
    # SQLAlchemy is slow to import.
    from tokenlane.apis.openai.store.database import resolve_url

    return replace(store, url=resolve_url(store.url, base).render_as_string(hide_password=False))


def _at_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # There is no such user, so it is a file that will not be found.
        return Path(path)


def _anchor(entry: ModelConfig, base: Path) -> ModelConfig:
    """Paths in a file are relative to that file."""

    def anchored(source: str) -> str:
        return str(folder) if (folder := base / _at_home(source)).exists() else source

    template = entry.chat_template
    if template and not is_named(template, base):
        template = str(base / _at_home(template))
    return replace(
        entry,
        name=entry.name or entry.source,
        source=anchored(entry.source),
        adapters={name: source and anchored(source) for name, source in entry.adapters.items()},
        chat_template=template,
    )
