"""Served models with no weights: a real tokenizer under any template."""

import asyncio
from dataclasses import replace

import msgspec
from tokenizers import AddedToken, Tokenizer

from tokenlane.apis.openai.chat.request import read_chat
from tokenlane.deployment import ModelConfig
from tokenlane.wiring import build_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# In the manner of Qwen3: it reasons, takes tools, and splits past turns on the closing tag.
THINKING_TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools|tojson }}<|im_end|>
{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ m.content.split('</think>')[-1] if m.role == 'assistant' and not loop.last else m.content }}
{%- for c in m.tool_calls %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments|tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% elif opened %}<think>{% endif %}{% endif %}"""

SEEING_TEMPLATE = """\
{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}
{%- for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
{%- endif %}{% endfor %}"""


def variant(info, template=None, added=(), special=(), **facts):
    """The model with another template, or with more tokens."""
    if added or special:
        tokenizer = Tokenizer.from_str(info.tokenizer.to_str())
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
        tokenizer.add_special_tokens(list(special))
        facts |= {"tokenizer": tokenizer, "vocab_size": tokenizer.get_vocab_size()}
    if template is not None:
        facts["chat_templates"] = template if isinstance(template, dict) else {"default": template}
    return replace(info, **facts)


def seeing(info, template=SEEING_TEMPLATE):
    """The model with an image placeholder. Only a scripted executor can run it."""
    info = variant(info, template, special=["<image>", "<start_of_image>", "<|image_pad|>"])
    placeholder = next(t for t in ("<start_of_image>", "<|image_pad|>", "<image>") if t in template)
    return replace(info, takes_images=True, image_token_id=info.tokenizer.token_to_id(placeholder))


def served(info, **entry):
    return build_model(msgspec.convert({"source": info.source, **entry}, ModelConfig), info)


def started(model, **options):
    """Whether an executor with these options is healthy once it has started."""

    async def start():
        try:
            await executor.start()
            return executor.healthy
        finally:
            await executor.stop()

    executor = served(model, executor=options).executor
    return asyncio.run(start())


def prepare(model, messages, **fields):
    body = msgspec.json.decode(msgspec.json.encode({"messages": messages, **fields}))
    _, request = read_chat(body)
    model.prepare(request)
    return request


def render(model, messages, **fields):
    return str(prepare(model, messages, **fields).prompt)


def constrained(model, messages=({"role": "user", "content": "Hi"},), **fields):
    request = prepare(model, messages, **fields)
    model.constrain.process(request)
    return request
