"""Embeddings, reranking and scores through the real server, against transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import normalize

from support.engines import TINY, load_reference, random_model, reference_logprobs
from support.paths import DATA
from support.pictures import data_url, noise
from support.servers import launched

MINI, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "The tide is high.",
    "Größe 帆",
    "A much longer sentence, which the others are padded to. " * 6,
]
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def save_both(folder, kind):
    text = TOWER | {
        "vocab_size": 30522,
        "max_position_embeddings": 16,
        "pad_token_id": 0,
        "eos_token_id": 102,
        "bos_token_id": 101,
    }
    config = transformers.AutoConfig.for_model(
        kind, text_config=text, vision_config=TOWER | {"image_size": 16, "patch_size": 4}
    )
    random_model(transformers.AutoModel, config).save_pretrained(folder)
    transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINI).save_pretrained(folder)


def save_decoder(folder):
    config = transformers.AutoConfig.for_model(
        "qwen3", **TINY | {"vocab_size": 30522, "head_dim": 12}
    )
    random_model(transformers.AutoModel, config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINI).save_pretrained(folder)
    modules = {
        "": ("Transformer", None),
        "1_Pooling": ("Pooling", {"pooling_mode_lasttoken": True}),
        "2_Dense": ("Dense", {"bias": False}),
    }
    (folder / "modules.json").write_text(
        json.dumps(
            [
                {"path": p, "type": f"sentence_transformers.models.{t}"}
                for p, (t, _) in modules.items()
            ]
        )
    )
    for path, (_, settings) in list(modules.items())[1:]:
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(settings))
    prompts = {"prompts": {"query": "ask: "}}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    save_file({"linear.weight": torch.eye(5, 48)}, folder / "2_Dense/model.safetensors")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("embeddings")


@pytest.fixture(scope="module")
def server(folder):
    for kind in ("clip", "siglip"):
        save_both(folder / kind, kind)
    save_decoder(folder / "decoder")
    models = [{"source": source} for source in (MINI, MARCO, "clip", "siglip", "decoder")]
    (folder / "d.yaml").write_text(json.dumps({"models": models}))
    with launched(folder, "-c", "d.yaml") as running, torch.no_grad():
        yield running


def embed(server, given, model=MINI, **fields):
    reply = server.client.embeddings.create(model=model, input=given, extra_body=fields)
    return np.array([item.embedding for item in reply.data])


def mean_pooled(texts, **options):
    inputs = transformers.AutoTokenizer.from_pretrained(MINI)(
        texts, padding=True, return_tensors="pt", **options
    )
    hidden = transformers.AutoModel.from_pretrained(MINI)(**inputs).last_hidden_state
    return normalize((hidden * inputs["attention_mask"][:, :, None]).sum(1)), inputs


def test_every_form_of_input_and_output(server):
    expected, inputs = mean_pooled(TEXTS)
    ids = [
        row[mask.bool()].tolist()
        for row, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
    for given, rows in ((TEXTS, 3), (ids, 3), (TEXTS[0], 1), (ids[0], 1)):
        np.testing.assert_allclose(embed(server, given), expected[:rows], atol=1e-3)
    reply = server.client.embeddings.create(
        model=MINI, input=TEXTS, encoding_format="float", dimensions=7
    )
    np.testing.assert_allclose(
        [x.embedding for x in reply.data], normalize(expected[:, :7]), atol=1e-3
    )
    assert reply.usage.prompt_tokens == sum(map(len, ids))
    with ThreadPoolExecutor(8) as pool:
        singly = np.concatenate(list(pool.map(lambda text: embed(server, text), TEXTS * 5)))
    np.testing.assert_allclose(singly, expected.repeat(5, 1), atol=1e-3)


@pytest.mark.parametrize("client", ["langchain", "openai", "vercel"])
def test_bodies_recorded_from_real_clients(server, client):
    body = json.loads((DATA / f"client_requests/{client}-11.json").read_text())["body"]
    assert len(server.http.post("/v1/embeddings", json=body | {"model": MINI}).json()["data"]) == 2


def test_truncation(server):
    for limit, length in ((-1, 256), (9, 9)):
        expected, _ = mean_pooled([TEXTS[2] * 9], truncation=True, max_length=length)
        np.testing.assert_allclose(
            embed(server, TEXTS[2] * 9, truncate_prompt_tokens=limit), expected, atol=1e-3
        )


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        *(("embeddings", {"input": given}, "input") for given in ("", [], [10**6], "word " * 300)),
        ("embeddings", {"input": ["a", ""]}, "input[1]"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions"),
        ("embeddings", {"input": [{"image": data_url(noise(0))}]}, "input[0].image"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
        ("rerank", {"query": "a", "documents": ["b"]}, "model"),
        (
            "rerank",
            {"model": MARCO, "query": "a", "documents": ["b", "word " * 600]},
            "documents[1]",
        ),
    ],
)
def test_refusals(server, route, fields, param):
    reply = server.http.post(f"/v1/{route}", json={"model": MINI} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_decoder_with_last_token_pooling_and_a_dense_layer(server, folder):
    tokenizer, model = (
        x.from_pretrained(folder / "decoder")
        for x in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    expected = [
        model(torch.tensor([tokenizer.encode(text)]))[0][0, -1, :5].tanh() for text in TEXTS
    ]
    np.testing.assert_allclose(embed(server, TEXTS, "decoder"), torch.stack(expected), atol=1e-3)
    asked = embed(server, TEXTS[0], "decoder", input_type="search_query")
    np.testing.assert_allclose(asked, embed(server, f"ask: {TEXTS[0]}", "decoder"), atol=1e-5)


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_texts_and_images_in_one_batch(server, folder, kind):
    model = transformers.AutoModel.from_pretrained(folder / kind)
    padding = {"padding": "max_length", "max_length": 16} if kind == "siglip" else {}
    ids = transformers.AutoTokenizer.from_pretrained(MINI)(
        [TEXTS[0]], return_tensors="pt", **padding
    )["input_ids"]
    pixels = transformers.SiglipImageProcessorPil.from_pretrained(folder / kind)(
        [noise(0)], return_tensors="pt"
    )
    output = model(input_ids=ids, **pixels)
    expected = torch.cat(
        [
            output.text_embeds,
            output.image_embeds,
            normalize(output.text_embeds + output.image_embeds),
        ]
    )
    text, image = {"text": TEXTS[0]}, {"image": data_url(noise(0))}
    np.testing.assert_allclose(
        embed(server, [text, image, text | image], kind), expected, atol=1e-3
    )


@pytest.mark.parametrize("limit", [None, 20])
def test_rerank(server, limit):
    query, documents = (
        "What causes the tides?",
        ["Cats purr.", "The moon's gravity causes tides.", TEXTS[2]],
    )
    cut = {"truncation": True, "max_length": limit} if limit else {}
    inputs = transformers.AutoTokenizer.from_pretrained(MARCO)(
        [query] * 3, documents, padding=True, return_tensors="pt", **cut
    )
    expected = (
        transformers.AutoModelForSequenceClassification.from_pretrained(MARCO)(**inputs)
        .logits[:, 0]
        .topk(2)
    )
    fields = {"query": query, "documents": documents, "top_n": 2, "truncate_prompt_tokens": limit}
    results = server.http.post("/v1/rerank", json=fields).json()["results"]
    for route in ("/rerank", "/v2/rerank"):
        same = server.http.post(route, json=fields).json()["results"]
        assert [x["document"] for x in same] == [x["document"] for x in results]
    assert [result["index"] for result in results] == expected.indices.tolist()
    assert [result["relevance_score"] for result in results] == pytest.approx(
        expected.values.tolist(), abs=1e-3
    )
    assert results[0]["document"]["text"] == documents[1]


def test_scores(real, smol):
    encode, reference = (lambda text: smol.tokenizer.encode(text).ids), load_reference(smol.folder)
    query, items, labels = "The capital of", [" France is", " Italy is"], encode(" Paris Rome")

    def scores(**fields):
        return real.http.post("/v1/score", json={"label_token_ids": labels, **fields}).json()[
            "scores"
        ]

    expected = torch.stack(
        [reference_logprobs(reference, encode(query + item))[-1, labels] for item in items]
    )
    np.testing.assert_allclose(scores(query=query, items=items), expected.exp(), rtol=0.02)
    as_ids = scores(query=encode(query), items=list(map(encode, items)), apply_softmax=True)
    np.testing.assert_allclose(as_ids, expected.softmax(-1), rtol=0.02)
    assert scores(query=items[0], items=query, item_first=True) == scores(
        query=query, items=items[:1]
    )
    refused = real.http.post(
        "/v1/score", json={"query": "a", "items": ["b"], "label_token_ids": [10**6]}
    )
    assert refused.json()["error"]["param"] == "label_token_ids"
