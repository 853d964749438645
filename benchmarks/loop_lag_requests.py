"""The cases of loop_lag.py that are one request, or many alike."""

from functools import partial

import msgspec
from loop_lag_cases import (
    ALL,
    BODY,
    CHAT,
    COMPLETIONS,
    CONTEXT,
    MESSAGES,
    REFUSED,
    RESPONSES,
    SCORED,
    SCORED_RESPONSE,
    ids,
    in_each_api,
    keys,
    post,
    raw,
    tools,
    turns,
    words,
)

# Long replies.
ECHO = {"prompt": [words(8000)] * 2, "echo": True, "n": 128, "max_tokens": 1}
LONG_ECHO = {"prompt": words(CONTEXT), "echo": True, "max_tokens": 1, "logprobs": 20}
post("echo", COMPLETIONS, lambda: ECHO, streams=True)
post("echo-ids", COMPLETIONS, lambda: ECHO | {"prompt": [ids(CONTEXT)]}, streams=True)
post("echo-logprobs", COMPLETIONS, lambda: ECHO | {"logprobs": 1}, streams=True)
post("echo-context", COMPLETIONS, lambda: LONG_ECHO, streams=True)
post(
    "prompt-logprobs",
    CHAT,
    lambda: {"messages": turns(1, words(CONTEXT - 500)), "max_tokens": 1, "prompt_logprobs": 20},
)
in_each_api("reply-context", lambda: {"max_tokens": CONTEXT - 500}, streams=True)
post(
    "logprobs-chat",
    CHAT,
    lambda: {"messages": turns(1), "max_tokens": CONTEXT - 500} | SCORED,
    streams=True,
)
post(
    "logprobs-completions",
    COMPLETIONS,
    lambda: {"prompt": "a", "max_tokens": CONTEXT, "logprobs": 20},
    streams=True,
)
post("logprobs-responses", RESPONSES, lambda: SCORED_RESPONSE, streams=True)
post("n-chat", CHAT, lambda: {"messages": turns(1), "n": 128, "max_tokens": 1000}, streams=True)
post(
    "n-logprobs",
    CHAT,
    lambda: {"messages": turns(1), "n": 128, "max_tokens": 200} | SCORED,
    streams=True,
)
MANY = {"prompt": [words(500)] * 16, "n": 128, "max_tokens": 20}
post("inputs-choices", COMPLETIONS, lambda: MANY, streams=True)
post("inputs-prompts", COMPLETIONS, lambda: MANY | {"prompt": [words(2000)] * 2048, "n": 1})
post(
    "inputs-usage",
    COMPLETIONS,
    lambda: (
        MANY | {"max_tokens": 1, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    ),
)
post(
    "inputs-score",
    "/v1/score",
    lambda: {"query": "a", "items": ["b"] * 2048, "label_token_ids": ids(2048)},
)
VECTORS = {"input": [words(250)] * 2048}
post("inputs-embeddings", "/v1/embeddings", lambda: VECTORS, ("inspector", "pool"), model="embed")
post(
    "inputs-base64",
    "/v1/embeddings",
    lambda: {"input": [ids(250)] * 2048, "encoding_format": "base64"},
    (),
    model="embed",
)
post(
    "inputs-rerank",
    "/v1/rerank",
    lambda: {"query": "a", "documents": [words(3000)] * 2048, "truncate_prompt_tokens": -1},
    (),
    model="rerank",
)
post("real-echo", COMPLETIONS, lambda: ECHO, (), model="real")
post(
    "real-choices",
    COMPLETIONS,
    lambda: {"prompt": words(50), "n": 128, "max_tokens": 2, "echo": True, "logprobs": 20},
    (),
    model="real",
)

# Long requests.
POOLED = (*ALL, "pool")
in_each_api("body-text", lambda: {"messages": turns(1, words(BODY // 5))}, POOLED, expect=REFUSED)
in_each_api("body-unknown", lambda: {"unknown": "é" * (BODY // 2)})
in_each_api(
    "body-surrogates", lambda: {"unknown": msgspec.Raw(b'"%b"' % (b"\\ud83d" * (BODY // 6)))}, ()
)
in_each_api("values-lists", lambda: {"unknown": raw(b"[[[[[[[[[]]]]]]]]]", 199_000)}, POOLED)
in_each_api("values-keys", lambda: {"unknown": keys(1_990_000)}, POOLED)
in_each_api("values-template", lambda: {"chat_template_kwargs": {"a": raw(b'{"a":1}', 990_000)}})
in_each_api(
    "values-format", lambda: {"guided_choice": raw(b"1.234567e-12", 1_990_000)}, (), expect=REFUSED
)
post("values-choices", CHAT, lambda: {"messages": turns(5000), "n": 128, "max_tokens": 1})
post("values-prompt", COMPLETIONS, lambda: {"prompt": ids(1_990_000)}, expect=REFUSED)
post(
    "values-parts",
    CHAT,
    lambda: {"messages": turns(1, raw(b'{"type":"text","text":"a"}', 660_000))},
    POOLED,
    expect=REFUSED,
)
in_each_api("depth", lambda: {"unknown": raw(b"[" * 250 + b"]" * 250, 7900)}, ())
in_each_api("messages", lambda: {"messages": turns(10_000)}, POOLED)
in_each_api("tools", lambda: {"tools": tools(1024, 2)}, POOLED)
in_each_api("tools-large", lambda: {"tools": tools(1024, 600)}, expect=REFUSED)
STOPS = [f"{(' more word one' * 73)[:1020]}{i:04}" for i in range(256)]
in_each_api("stops", lambda: {"stop": STOPS, "max_tokens": 2000})
post(
    "stops-choices",
    COMPLETIONS,
    lambda: MANY | {"stop": [f"{i:03}{'x' * 1021}" for i in range(256)]},
)
in_each_api("listed-bias", lambda: {"logit_bias": {str(i): 1 for i in range(128_000)}})
in_each_api("listed-stops", lambda: {"stop_token_ids": ids(300_000)})
COUNTED = turns(1, words(1_040_000))
post(
    "counted-tokenize",
    "/tokenize",
    lambda: {"messages": COUNTED, "return_token_strs": True},
    POOLED,
)
post("counted-detokenize", "/detokenize", lambda: {"tokens": ids(1_990_000)}, ())
post("counted-explain", "/explain", lambda: {"messages": COUNTED}, ())
post("counted-explain-messages", "/explain", lambda: {"messages": turns(10_000, words(90))}, ())
post("counted-responses", f"{RESPONSES}/input_tokens", lambda: {"input": COUNTED}, ())
post("counted-anthropic", f"{MESSAGES}/count_tokens", lambda: {"messages": COUNTED}, ())
post(
    "truncation",
    RESPONSES,
    lambda: {"input": turns(10_000, words(500)), "truncation": "auto", "max_output_tokens": 16},
    (),
)
post(
    "inspect-generate",
    "/inspect/generate",
    lambda: {"messages": turns(1, words(30_000)), "max_tokens": 30_000},
    (),
)

# Formats of nearly `limits.schema_size`. Each is taken, or refused as too costly.
FORMATS = {
    "properties": lambda: {"guided_json": tools(1, 36_000)[0]["function"]["parameters"]},
    "enum": lambda: {"guided_json": {"enum": [f"{i:05}" for i in range(130_000)]}},
    "alternatives": lambda: {"guided_json": {"anyOf": [{"const": i} for i in range(64_000)]}},
    "choice": lambda: {"guided_choice": [f"{i:05}" for i in range(130_000)]},
    "regex": lambda: {"guided_regex": "|".join(f"{i:05}" for i in range(174_000))},
    "grammar": lambda: {"guided_grammar": "root ::= " + " | ".join(["[a-z]"] * 130_000)},
}
for kind, fields in FORMATS.items():
    body = partial(lambda fields: {"messages": turns(1), "max_tokens": 1} | fields(), fields)
    post(f"format-{kind}", CHAT, body, (), expect=(200, 400), model="real")
post(
    "format-long-text",
    CHAT,
    lambda: {"messages": turns(1, "{é" + words(BODY // 5 - 99)), "guided_json": {"type": "array"}},
    (),
    expect=REFUSED,
)

# Many at once.
in_each_api("queue", lambda: {"max_tokens": 50}, streams=True, times=1000)
post("queue-long", CHAT, lambda: {"messages": turns(2000), "max_tokens": 1}, times=100)
post(
    "queue-bodies",
    CHAT,
    lambda: {"messages": turns(1), "max_tokens": 1, "unknown": raw(b'{"a":[]}', 200_000)},
    (),
    times=20,
)
