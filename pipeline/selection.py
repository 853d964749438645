"""Which served model a request means."""

from collections.abc import Sequence

from tokenlane.pipeline.errors import RequestError
from tokenlane.pipeline.model import Task
from tokenlane.pipeline.served_model import ServedModel


def select_model(
    models: Sequence[ServedModel], name: str | None, task: Task | None = None
) -> ServedModel:
    """With no name, the only model that can do the task. Adapters must be named."""
    fitting = [m for m in models if task in (None, m.info.task) and not m.base] or models
    found = [m for m in models if m.name == name] if name else fitting if len(fitting) == 1 else []
    for model in found:
        if task not in (None, model.info.task):
            message = f"The model `{model.name}` cannot {task}: its task is to {model.info.task}."
            raise RequestError(message, param="model")
        return model
    served = ", ".join(f"`{model.name}`" for model in models)
    if not name:
        raise RequestError(f"`model` is required: this server has {served}.", param="model")
    raise RequestError(
        f"The model `{name[:200]}` does not exist. This server has {served}.",
        param="model",
        code="model_not_found",
        status=404,
    )


def select_adapter(models: Sequence[ServedModel], model: ServedModel, name: str) -> ServedModel:
    """Among those that the deployment lists for `model`. The name is never taken for a path."""
    adapters = [model] if model.base else [each for each in models if each.base == model.name]
    for adapter in adapters:
        if adapter.name == name:
            return adapter
    listed = ", ".join(f"`{adapter.name}`" for adapter in adapters) or "none"
    raise RequestError(
        f"`lora_path` must be the name of an adapter of `{model.name}`, which has {listed}.",
        param="lora_path",
    )
