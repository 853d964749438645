"""Visits that leave nothing behind: generating, embedding, and clients that misbehave."""

import asyncio
import io
import wave
from contextlib import suppress

import aiohttp
import numpy as np
from soak_checker import Failed, choices_of, message_of, same
from soak_client import Visit
from soak_models import DIRECTIONS, LIMITED_KEY, NEEDLES, TEMPLATE_TOKENS, token_ids

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
_MALFORMED = [b"", b"{", b"[]", b"\xff", b"[" * 9999, b'{"model": 3}', b'{"model": "plain"}x']


def user(words: list[str]) -> list[dict]:
    return [{"role": "user", "content": "".join(words)}]


async def _choices(visit: Visit, route: str, body: dict) -> tuple[list[str], dict]:
    if not visit.stream:
        return choices_of([await visit.json(route, body)])
    *chunks, end = await visit.events(route, body | {"stream_options": {"include_usage": True}})
    result = choices_of(chunks)
    same(end, "[DONE]", "a stream's end")
    return result


def _check_usage(visit: Visit, got: tuple[int, int], expected: tuple[int, int]) -> None:
    if visit.model == "plain":  # Middleware adds what it abandons.
        same(got, expected, "the tokens in and out")


async def chat(visit: Visit) -> None:
    (body, count), words, n = visit.sampling(), visit.words(), visit.rng.choice([1, 1, 1, 2])
    body |= {"messages": user(words), "max_tokens": count, "n": n}
    texts, usage = await _choices(visit, CHAT, body)
    same(texts, [visit.needle * count] * n, "the choices")
    used = usage["prompt_tokens"], usage["completion_tokens"]
    _check_usage(visit, used, (len(words) + TEMPLATE_TOKENS, count * n))


async def crowd(visit: Visit) -> None:
    """Its choices outgrow the KV cache together, so some are preempted and computed again."""
    body = {"model": "plain", "messages": user(visit.words()), "max_tokens": 150, "n": 16}
    texts, _ = choices_of([await visit.json(CHAT, body)])
    same(texts, [visit.needle * 150] * 16, "the choices")


async def completion(visit: Visit) -> None:
    body, count = visit.sampling()
    needles = [visit.needle, visit.rng.choice(NEEDLES)][: visit.rng.choice([1, 1, 2])]
    prompts = list(map(visit.words, needles))
    body |= {"prompt": list(map(visit.rng.choice(["".join, token_ids]), prompts))}
    texts, usage = await _choices(visit, COMPLETIONS, body | {"max_tokens": count})
    same(texts, [needle * count for needle in needles], "the choices")
    used = usage["prompt_tokens"], usage["completion_tokens"]
    _check_usage(visit, used, (sum(map(len, prompts)), count * len(prompts)))


async def constrained(visit: Visit) -> None:
    """Most grammars are cached, and one in twenty has to be compiled."""
    text = f"case {visit.number if visit.rng.random() < 0.05 else visit.rng.randrange(3)}"
    field, value, expected = visit.rng.choice(
        [("guided_choice", [text], text), ("guided_json", {"const": text}, f'"{text}"')]
    )
    body = {"model": visit.model, "prompt": "".join(visit.words()), "max_tokens": 64, field: value}
    same((await _choices(visit, COMPLETIONS, body))[0], [expected], "the constrained text")


async def anthropic(visit: Visit) -> None:
    (body, count), words = visit.sampling(), visit.words()
    body |= {"messages": user(words), "max_tokens": count}
    if visit.stream:
        text, usage = message_of(await visit.events(MESSAGES, body))
    else:
        message = await visit.json(MESSAGES, body)
        text, usage = "".join(block["text"] for block in message["content"]), message["usage"]
    same(text, visit.needle * count, "the message")
    used = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]
    _check_usage(visit, used, (len(words) + TEMPLATE_TOKENS, count))


async def embedding(visit: Visit) -> None:
    visit.engine, needles = "embedder", [visit.needle, visit.rng.choice(NEEDLES)]
    body = {"model": "embedder", "input": ["".join(visit.words(x)) for x in needles]}
    vectors = np.array([x["embedding"] for x in (await visit.json("/v1/embeddings", body))["data"]])
    nearest = (vectors @ DIRECTIONS.T).argmax(1).tolist()
    same(nearest, token_ids(needles), "the needles nearest to the vectors")


async def score(visit: Visit) -> None:
    other = NEEDLES[(visit.number + 1) % len(NEEDLES)]
    body = {
        "model": "plain",
        "items": ["".join(visit.words()), "".join(visit.words(other))],
        "label_token_ids": token_ids([visit.needle, other]),
    }
    scores = (await visit.json("/v1/score", body))["scores"]
    same(np.round(scores, 2).tolist(), [[1, 0], [0, 1]], "the scores")


async def tokens(visit: Visit) -> None:
    visit.engine, words = None, visit.words()
    text, ids, body = "".join(words), token_ids(words), {"model": "plain"}
    same((await visit.json("/tokenize", body | {"prompt": text}))["tokens"], ids, "the ids")
    same((await visit.json("/detokenize", body | {"tokens": ids}))["prompt"], text, "the text")
    counted = await visit.json(f"{MESSAGES}/count_tokens", body | {"messages": user(words)})
    same(counted["input_tokens"], len(words) + TEMPLATE_TOKENS, "the count")


async def transcription(visit: Visit) -> None:
    """The weights are random, so only the sound's length tells whose reply it is."""
    visit.engine, tenths, file = "whisper", visit.rng.randint(10, 40), io.BytesIO()
    times = np.arange(tenths * 1600) / 16_000
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(2800 * times) * (times % 1 < 0.6)).astype("<i2").tobytes())
    form = aiohttp.FormData({"model": "ears", "response_format": "verbose_json"})
    form.add_field("file", file.getvalue(), filename="beeps.wav")
    heard = await visit.json("/v1/audio/transcriptions", data=form)
    same(round(heard["duration"] * 10), tenths, "the sound's length")


async def limited(visit: Visit) -> None:
    """With the one key for which a 429 is a right answer."""
    visit.key, visit.model = LIMITED_KEY, "plain"
    try:
        await visit.rng.choice([chat, anthropic])(visit)
    except Failed as failure:
        if failure.status != 429:
            raise


async def malformed(visit: Visit) -> None:
    visit.engine, rng = None, visit.rng
    route = rng.choice([CHAT, COMPLETIONS, MESSAGES, "/v1/responses", "/v1/embeddings"])
    body = {"model": "plain", "messages": user(visit.words()), "max_tokens": 1}
    match rng.randrange(6):
        case 0:
            await visit.refused(401, route, body, key="key-of-nobody")
        case 1:
            await visit.refused(404, rng.choice([CHAT, MESSAGES]), body | {"model": "none"})
        case 2:
            visit.engine, too_long = "llama", user(visit.words()[:1] * 2100)
            await visit.refused(400, rng.choice([CHAT, MESSAGES]), body | {"messages": too_long})
        case _:
            await visit.refused(400, route, data=rng.choice(_MALFORMED))


async def hang_up(visit: Visit) -> None:
    """While it sends, while it waits, or once its stream has begun."""
    rng, words = visit.rng, visit.words()
    route, body = rng.choice(
        [
            (CHAT, {"messages": user(words), "max_tokens": 900, "n": 2}),
            (COMPLETIONS, {"prompt": "".join(words), "max_tokens": 900}),
            (MESSAGES, {"messages": user(words), "max_tokens": 900}),
            ("/v1/responses", {"input": "".join(words), "max_output_tokens": 900}),
        ]
    )

    async def half_a_body():
        yield b'{"model": "pla'
        await asyncio.Event().wait()

    content = {"json": body | {"model": visit.model, "stream": visit.stream}}
    if stalls := rng.random() < 0.2:
        content = {"data": half_a_body()}
    visit.sent["requests"] += 1
    with suppress(TimeoutError):
        async with (
            asyncio.timeout(rng.random() / 5 if stalls or not visit.stream else None),
            visit.session.post(route, headers=visit.headers(), **content) as response,
        ):
            await response.content.readany()
            response.close()
