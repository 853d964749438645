"""The deployment that a command's flags describe."""

from argparse import Namespace

from tokenlane.deployment import Deployment, load_deployment
from tokenlane.overrides import Override

_KEYS = {
    "host": "server.host",
    "port": "server.port",
    "served_model_name": "name",
    "revision": "revision",
    "chat_template": "chat_template",
    "max_model_len": "context_length",
    "trust_remote_code": "trust_remote_code",
    "device": "executor.device",
}


def deployment_of(options: Namespace) -> Deployment:
    overrides = [Override.parse(assignment) for assignment in options.set]
    overrides += [
        Override(f"--{flag.replace('_', '-')}", tuple(key.split(".")), (value,))
        for flag, key in _KEYS.items()
        if (value := getattr(options, flag, None)) not in (None, "")
    ]
    return load_deployment(
        options.config, options.model, overrides, getattr(options, "api_key", ())
    )
