"""Starting and stopping processors and middleware."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.mistakes import blame
from tokenlane.pipeline.plugin_loop import wait_for
from tokenlane.pipeline.processor import Plugin
from tokenlane.pipeline.registry import blaming

Wait = Callable[[Awaitable[Any]], Any]


@contextmanager
def started(plugins: Iterable[tuple[str, Plugin]], wait: Wait = wait_for) -> Iterator[None]:
    """It blocks, so never enter or leave it on the server's loop. `wait` runs async hooks."""
    with ExitStack() as stack:
        for name, plugin in plugins:
            stack.callback(_stop, name, plugin, wait)
            with blaming(f"`{name}`"):
                try:
                    _call(plugin, "start", wait)
                except ConfigError:
                    raise
                except (Exception, SystemExit) as error:
                    raise ConfigError(f"it failed to start: {error!r}") from error
        yield


def _stop(name: str, plugin: Plugin, wait: Wait) -> None:
    try:
        _call(plugin, "stop", wait)
    except (Exception, SystemExit) as error:
        blame(name, error, "`stop` of")


def _call(plugin: Plugin, hook: str, wait: Wait) -> None:
    method = getattr(plugin, hook)
    # A processor may have a list of stop strings, or a method for requests, under such a name.
    is_hook = inspect.ismethod(method) and not inspect.signature(method).parameters
    if is_hook and inspect.isawaitable(pending := method()):
        wait(pending)
