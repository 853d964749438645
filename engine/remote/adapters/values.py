"""Parts of a request that vLLM and SGLang take alike."""

import base64
import hashlib
import io
from typing import Any

import PIL.Image
from msgspec.structs import replace

from tokenlane.pipeline.executor import GenerationRequest
from tokenlane.pipeline.image import Image
from tokenlane.pipeline.model import ModelInfo

_LEAST_TOP_P = 1e-9  # Both refuse 0, which to us means the likeliest token alone.
_LAST_RESORT = -100.0


def ending_with_its_grammar(request: GenerationRequest, model: ModelInfo) -> GenerationRequest:
    """An engine drops a grammar at the end token, which `ignore_eos` would then run on past.

    So the token ends the reply after all, but is chosen only if the grammar allows no other.
    """
    ignored = model.end_token_ids - request.stop_token_ids
    if not (ignored and request.constraint):
        return request
    bias = dict(request.logit_bias) | dict.fromkeys(ignored, _LAST_RESORT)
    stops = request.stop_token_ids | ignored
    return replace(request, logit_bias=tuple(bias.items()), stop_token_ids=stops)


def sampling_values(request: GenerationRequest, model: ModelInfo) -> dict[str, Any]:
    """Every one is sent, since the engines' defaults are not ours."""
    return {
        "n": 1,
        "temperature": request.temperature,
        "top_p": max(request.top_p, _LEAST_TOP_P),
        "top_k": request.top_k or -1,
        "min_p": request.min_p,
        "repetition_penalty": request.repetition_penalty,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        "logit_bias": {str(token_id): bias for token_id, bias in request.logit_bias if bias}
        or None,
        "stop_token_ids": sorted(request.stop_token_ids),
        "ignore_eos": not model.end_token_ids <= request.stop_token_ids,
    }


def signed_seed(request: GenerationRequest) -> int | None:
    """Both hold it in 64 signed bits, and vLLM takes -1 for none."""
    return None if request.seed is None else request.seed % 2**63


def data_url(image: Image) -> str:
    """The pixels that our chain checked, so that the engine fetches nothing for a client."""
    file = io.BytesIO()
    picture = PIL.Image.frombytes("RGB", (image.width, image.height), image.rgb)
    picture.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getbuffer()).decode()}"


def salt(request: GenerationRequest) -> dict[str, str]:
    """Hashed, since vLLM refuses long ones and some characters."""
    if not request.cache_salt:
        return {}
    return {"cache_salt": hashlib.sha256(request.cache_salt.encode()).hexdigest()}
