"""SmolVLM-256M through the real server."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from support.conversations import user
from support.pictures import data_url, noise, part, text
from support.responses import respond, text_of
from support.servers import launched

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = text("What colour is this picture? Answer in one word.")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with launched(tmp_path_factory.mktemp("vision"), MODEL) as running:
        yield running


@pytest.fixture(scope="module")
def reference():
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    return AutoProcessor.from_pretrained(MODEL), model


def ask(server, messages, **fields):
    return server.client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=6, **fields
    )


@pytest.mark.parametrize(
    ("pictures", "detail"),
    [
        pytest.param([noise(1)], "low", marks=pytest.mark.slow),
        ([noise(1), noise(2, (3, 3))], "low"),
        pytest.param([noise(3, (90, 20))], "auto", marks=pytest.mark.slow),
    ],
)
def test_logprobs_match_transformers(server, reference, pictures, detail):
    reply = ask(
        server, [user([*(part(x, detail=detail) for x in pictures), QUESTION])], logprobs=True
    )
    processor, model = reference
    prompt = processor.apply_chat_template(
        [user([{"type": "image"}] * len(pictures) + [QUESTION])], add_generation_prompt=True
    )
    inputs = processor(
        text=prompt, images=pictures, do_image_splitting=detail != "low", return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        max_new_tokens=6,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    ours = [entry.logprob for entry in reply.choices[0].logprobs.content]
    expected = [logits.log_softmax(-1).max().item() for logits in output.logits]
    assert ours and ours == pytest.approx(expected[: len(ours)], abs=0.05)


OTHERS = [
    pytest.param(x, marks=pytest.mark.slow) for x in ("JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
]


@pytest.mark.parametrize("kind", ["PNG", *OTHERS])
def test_it_names_the_colour(server, kind):
    url = data_url(Image.new("RGB", (64, 64), "red"), kind)
    assert (
        "red"
        in ask(server, [user([part(url, detail="low"), QUESTION])])
        .choices[0]
        .message.content.lower()
    )


def test_responses_and_a_follow_up_that_reuses_the_picture(server):
    picture = {
        "type": "input_image",
        "image_url": data_url(Image.new("RGB", (64, 64), "blue")),
        "detail": "low",
    }
    content = [picture, {"type": "input_text", "text": QUESTION["text"]}]
    first = respond(server, input=[user(content)], temperature=0, max_output_tokens=6)
    assert "blue" in text_of(first).lower()
    second = respond(server, input="Sure?", previous_response_id=first["id"], max_output_tokens=1)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= 80
