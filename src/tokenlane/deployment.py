"""The deployment YAML."""

import os
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, field
from msgspec.structs import replace

from tokenlane.apis.settings import ApiSettings
from tokenlane.apis.store.database import resolve_url
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.model import Task
from tokenlane.pipeline.processor import Options
from tokenlane.pipeline.registry import blaming
from tokenlane.pipeline.sizes import parse_size
from tokenlane.yaml_file import read_yaml

KEYS_VARIABLE = "TOKENLANE_API_KEY"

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
    encryption_key: Annotated[str, Meta(min_length=32)] | None = None

    def max_bytes(self) -> int:
        return parse_size(self.max_size, "store.max_size")


class InputChains(Options, frozen=True):
    chat: Chain | None = None
    completion: Chain | None = None
    embedding: Chain | None = None


class ModelConfig(Options, frozen=True):
    source: Name
    name: Name | None = None
    chat_template: Name | None = None  # a file
    context_length: Annotated[int, Meta(ge=2)] | None = None
    task: Task | None = None
    images: bool = True
    trust_remote_code: bool = False
    executor: dict[str, Any] = {}
    input: InputChains = field(default_factory=InputChains)
    output: Chain | None = None


class PreprocessConfig(Options, frozen=True):
    workers: Annotated[int, Meta(ge=0, le=256)] = 0  # 0: threads


class Deployment(Options, frozen=True):
    server: ServerConfig = field(default_factory=ServerConfig)
    store: StoreConfig = field(default_factory=StoreConfig)
    preprocess: PreprocessConfig = field(default_factory=PreprocessConfig)
    models: list[ModelConfig] = []


def load_deployment(
    file: Path | None,
    model: str | None,
    chat_template: Path | None,
    trust_remote_code: bool = False,
) -> Deployment:
    """The file, with the command line on top. Every model in the result has a name."""
    deployment = Deployment() if file is None else _read(file)
    models = deployment.models
    if model is not None:
        listed = [entry for entry in models if model in (entry.name, entry.source)]
        if models and not listed:
            raise ConfigError(f"{file} lists its own models, and `{model}` is not among them")
        models = listed or [ModelConfig(source=model, name=model)]
    if not models:
        raise ConfigError("name a MODEL, or give a deployment file that lists `models` with -c")
    for entry in models:
        if deployment.server.workers > 1 and entry.executor.get("kind", "local") == "local":
            raise ConfigError(
                f"{file}: `server.workers` needs remote executors: each worker would load its own "
                f"copy of `{entry.name}`. For heavy input chains, set `preprocess.workers`"
            )
    if chat_template is not None:
        models = [replace(entry, chat_template=str(chat_template)) for entry in models]
    if trust_remote_code:
        models = [replace(entry, trust_remote_code=True) for entry in models]
    keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
    if KEYS_VARIABLE in os.environ and not (keys or deployment.server.api_keys):
        raise ConfigError(f"{KEYS_VARIABLE} is set but empty; unset it to serve without a key")
    server = replace(deployment.server, api_keys=[*deployment.server.api_keys, *keys])
    return replace(deployment, server=server, models=models)


def _read(file: Path) -> Deployment:
    deployment = read_yaml(file, Deployment)
    models = [_anchor(entry, file.parent) for entry in deployment.models]
    names = [entry.name for entry in models]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise ConfigError(f"{file}: two models are called `{repeated}`; give each its own `name`")
    with blaming(str(file)):
        deployment.store.max_bytes()  # A fault must show in `check` too.
        deployment.server.limits.body_bytes()
        url = resolve_url(deployment.store.url, file.parent).render_as_string(hide_password=False)
    return replace(deployment, models=models, store=replace(deployment.store, url=url))


def _at_home(path: str) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:  # There is no such user, so it is a file that will not be found.
        return Path(path)


def _anchor(entry: ModelConfig, base: Path) -> ModelConfig:
    """Paths in a file are relative to that file."""
    folder = base / _at_home(entry.source)
    return replace(
        entry,
        name=entry.name or entry.source,
        source=str(folder) if folder.is_dir() else entry.source,
        chat_template=entry.chat_template and str(base / _at_home(entry.chat_template)),
    )
