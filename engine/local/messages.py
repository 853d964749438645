"""What the server and the worker process say to each other, and how it is framed."""

from typing import Annotated, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from tokenlane.pipeline.audio.window import Window, WindowTokens
from tokenlane.pipeline.executor import Fallback, GenerationRequest, Step
from tokenlane.pipeline.model import Task
from tokenlane.pipeline.processor import Options
from tokenlane.pipeline.share import Share
from tokenlane.pipeline.sizes import parse_size

Positive = Annotated[int, Meta(ge=1, le=1 << 20)]
T = TypeVar("T")

_HEADER_BYTES = 8


class LocalOptions(Options, frozen=True, kw_only=True):
    device: str = "auto"
    kernels: Literal["auto", "avx2", "portable", "torch"] = "auto"
    weights: Literal["exact", "int8", "int4", "fp8", "random"] = "exact"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    threads: Positive | None = None
    kv_cache_memory: int | str = "auto"
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] = 0.9
    max_batch_tokens: Positive | None = None
    max_sequences: Positive = 128
    prefix_caching: bool = True
    prompt_lookup: bool = True
    step_timeout: Annotated[float, Meta(gt=0)] = 600

    def cache_bytes(self) -> int | None:
        """None: auto."""
        setting = self.kv_cache_memory
        return None if setting == "auto" else parse_size(setting, "kv_cache_memory")


class GrammarVocabulary(Struct, kw_only=True):
    tokens: list[bytes]
    end_ids: list[int]
    control_ids: list[int]  # These have text, but are kept out of quoted strings.


class CompileJob(Struct, frozen=True):
    grammar: bytes
    compact_json: bool
    seconds: float  # of CPU time
    # `vet`: only to learn whether it compiles. `lazy`: without its masks, to be sent as a tag.
    mode: Literal["masks", "vet", "lazy"] = "masks"


class Compiled(Struct):
    serialized: bytes = b""
    fault: str = ""  # the grammar's own


class Grammar(Struct):
    key: bytes
    serialized: bytes  # It runs to megabytes, so it is empty if the worker has it already.
    lazy: bool = False  # It is a structural tag, whose masks are computed as they are needed.


class NextGrammar(Struct, tag=True):
    """For a sequence that has asked for tools: one that has them, and allows all its text."""

    id: int
    grammar: Grammar


class ForgetGrammar(Struct, tag=True):
    key: bytes


class Load(Struct, tag=True, kw_only=True):
    """The server's first message. The answer is `Ready` or `LoadFailed`."""

    source: str
    folder: str
    context_length: int
    options: LocalOptions
    vocabulary: GrammarVocabulary | None = None
    task: Task = "generate"
    images: bool = False
    trust_remote_code: bool = False
    adapters: dict[str, str] = {}  # their folders, by name
    # Of a speech model: its languages' codes, and its control tokens' ids by their text.
    languages: list[str] = []
    control_tokens: dict[str, int] = {}


class Array(Struct):
    dtype: str
    shape: tuple[int, ...]
    data: bytes


class NewImage(Struct, tag=True):
    key: bytes
    arrays: dict[str, Array]


class ForgetImage(Struct, tag=True):
    """Sequences that use it keep it until they end."""

    key: bytes


class Placement(Struct):
    """Where an image's tokens stand in a prompt."""

    key: bytes
    positions: list[int]  # of the image's tokens


class Encode(Struct, tag=True):
    """An input to embed or rank. Its vector comes in `Outputs`, under its id."""

    id: int
    token_ids: list[int]
    type_ids: list[int] = []
    image: dict[str, Array] = {}
    dimensions: int | None = None
    share: Share = Share()
    unpooled_tokens: int = 0


class Transcribe(Struct, tag=True):
    """Its tokens come in `Outputs`, under its id."""

    id: int
    window: Window

    @property
    def share(self) -> Share:
        return self.window.share


class Submit(Struct, tag=True):
    """A sequence to generate. Its steps come in `Outputs`, under its id."""

    id: int
    request: GenerationRequest
    grammar: Grammar | None = None
    images: list[Placement] = []
    cues: dict[str, list[str]] = {}  # of the tools that its grammar lacks


class Compiling(Struct, tag=True):
    """So many cores are busy with grammars. Threads that share one would stall at each barrier."""

    count: int


class Abort(Struct, tag=True):
    id: int


class Ready(Struct, tag=True):
    context_length: int  # less than the model's, if the cache cannot hold that much
    notes: list[str]
    embedding_size: int = 0
    fallbacks: tuple[Fallback, ...] = ()


class LoadFailed(Struct, tag=True):
    reason: str


class Outputs(Struct, tag=True):
    """Everything that one step produced."""

    steps: list[tuple[int, Step]] = []
    vectors: list[tuple[int, bytes]] = []
    failures: list[tuple[int, str]] = []
    dead_ends: list[int] = []  # those of the failures that a request's own constraint caused
    wanted_tools: list[tuple[int, list[str]]] = []  # Each of these waits for a `NextGrammar`.
    windows: list[tuple[int, WindowTokens]] = []


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


class Unframer(Generic[T]):
    """Reassembles messages from a stream of bytes."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[T]) -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= (
            end := _HEADER_BYTES + int.from_bytes(self._buffer[:_HEADER_BYTES])
        ):
            messages.append(self._decoder.decode(self._buffer[_HEADER_BYTES:end]))
            del self._buffer[:end]
        return messages
