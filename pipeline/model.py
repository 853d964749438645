"""What processors and executors may know about a model without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct
from tokenizers import Tokenizer

from tokenlane.pipeline.vocabulary import Vocabulary

Task = Literal["generate", "embed", "rerank", "classify", "transcribe"]


class SamplingDefaults(Struct, frozen=True, kw_only=True):
    """OpenAI's defaults, unless the model's generation config has its own."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelInfo:
    """Read from a model's small files at start-up. Nothing changes it afterwards."""

    source: str  # a hub id or a folder
    folder: Path  # holds its configuration and tokenizer files
    context_length: int
    vocab_size: int
    tokenizer: Tokenizer
    special_tokens: Mapping[str, str]  # by the names that templates use, such as `bos_token`
    chat_templates: Mapping[str, str]  # by name; a lone template is called `default`
    end_token_ids: frozenset[int]
    sampling_defaults: SamplingDefaults
    end_strings: tuple[str, ...] = ()  # end a chat's reply, where the vocabulary has no such token
    task: Task = "generate"
    labels: tuple[str, ...] = ()  # of a classifier's scores
    # That a speech model tells apart: their names, by code. One for English alone has none.
    languages: Mapping[str, str] = field(default_factory=dict)
    takes_images: bool = False
    trust_remote_code: bool = False  # whether Python files in `folder` may run
    image_token_id: int | None = None  # what a chat template writes for an image
    # LoRA adapters by name, with their folders if the executor is local.
    adapters: Mapping[str, Path | None] = field(default_factory=dict)
    # What sentence-transformers does to each text before tokenizing it.
    text_prefix: str = ""  # its default prompt
    prompts: Mapping[str, str] = field(default_factory=dict)  # by the names that requests give
    # If pooling leaves a prompt out: for each one's text, how many tokens that is.
    unpooled_tokens: Mapping[str, int] = field(default_factory=dict)
    lowercase: bool = False  # `tokenizer` does it
    truncates_left: bool = False
    takes_type_ids: bool = True
    # The output chain settles these. The formats are registry names.
    tool_format: str | None = None
    reasoning_format: str | None = None
    # Of those that a deployment spells out: under `tools` and `reasoning`, as it gives them.
    described_formats: Mapping[str, Any] = field(default_factory=dict)
    markers: frozenset[str] = frozenset()  # the formats' fixed texts, which may spell tokens

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer)

    @cached_property
    def marker_tokens(self) -> dict[str, int]:
        """The added tokens that the markers are written with."""
        return {
            token.content: token_id
            for token_id, token in self.tokenizer.get_added_tokens_decoder().items()
            if len(token.content.strip()) > 2
            and not token.content.isalnum()
            and any(token.content in marker for marker in self.markers)
        }
