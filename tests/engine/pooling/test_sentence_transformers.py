"""Tiny random models that sentence-transformers has saved, served and compared with it."""

import json
import shutil
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import openai
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from support.engines import random_model
from support.models import served
from support.servers import in_thread
from tokenlane.engine.local.messages import Encode, Load, LocalOptions
from tokenlane.engine.pooling.engine import load_pooling_engine
from tokenlane.model_files import load_model_info
from tokenlane.pipeline.errors import ConfigError
from tokenlane.pipeline.executor import Capabilities, Executor

TEXTS = ["tide", "The tide is high", "a ferry that waits for the tide, and then sails"]
PROMPTS = {"query": "ask: ", "document": "a page: ", "Clustering": "group: "}
WIDTH = 16
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"


class InProcess(Executor):
    """The worker's engine without its process, which would take seconds for each model."""

    capabilities = None

    def __init__(self, info):
        super().__init__(LocalOptions(), info)
        load = Load(
            source=info.source,
            folder=str(info.folder),
            context_length=info.context_length,
            options=LocalOptions(device="cpu"),
            task=info.task,
        )
        self._engine, ready = load_pooling_engine(load)
        self.capabilities = Capabilities(
            context_length=ready.context_length, embedding_size=ready.embedding_size
        )

    async def submit(self, request):
        raise NotImplementedError

    async def encode(self, requests):
        vectors = {}
        for number, request in enumerate(requests):
            fields = msgspec.to_builtins(request) | {"id": number, "image": {}}
            self._engine.handle(msgspec.convert(fields, Encode))
        while self._engine.busy:
            vectors |= dict(self._engine.step().vectors)
        return [vectors[number] for number in range(len(requests))]


def load(folder, **entry):
    info = load_model_info(str(folder), **entry)
    return replace(served(info, name=folder.name), executor=InProcess(info))


@contextmanager
def serving(*folders, **entry):
    with in_thread(*(load(folder, **entry) for folder in folders)) as server:
        yield server


def embed(server, folder, texts=TEXTS, **fields):
    reply = server.client.embeddings.create(model=folder.name, input=texts, extra_body=fields)
    return np.array([item.embedding for item in reply.data])


def same(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


def amend(file, **settings):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | settings))


@pytest.fixture(scope="module")
def st():
    """The library's classes. It takes seconds to import, which collecting should not cost."""
    import sentence_transformers
    from sentence_transformers.sentence_transformer import modules

    return SimpleNamespace(**vars(sentence_transformers) | vars(modules))


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """Plain transformers models, with a token for each letter, in both cases."""
    root = tmp_path_factory.mktemp("bases")
    pieces = ["<pad>", "<unk>", "<s>", "</s>", *map(chr, range(33, 123))]
    letters = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, [], unk_token="<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    letters.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 2), ("</s>", 3)]
    )
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "vocab_size": len(pieces)}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 64}
    for name, kind, family, own in (
        ("encoder", transformers.AutoModel, "bert", {}),
        ("scorer", transformers.AutoModelForSequenceClassification, "bert", {"num_labels": 1}),
        ("decoder", transformers.AutoModelForCausalLM, "llama", {}),
    ):
        with torch.no_grad():
            config = transformers.AutoConfig.for_model(family, **sizes, **own)
            random_model(kind, config).save_pretrained(root / name)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=letters,
            model_input_names=["input_ids", "attention_mask", "token_type_ids"][
                : 2 + (family == "bert")
            ],
            **dict(zip(("pad_token", "unk_token", "bos_token", "eos_token"), pieces, strict=False)),
        ).save_pretrained(root / name)
    return root


@pytest.fixture
def save(st, bases, tmp_path):
    def saved(*modules, base="encoder", kind=st.SentenceTransformer, safe=True, **settings):
        folder = tmp_path / f"m{len(list(tmp_path.iterdir()))}"
        with torch.no_grad():
            for parameter in (each for module in modules for each in module.parameters()):
                parameter += 0.3 * torch.randn_like(parameter)
        model = kind(
            modules=[st.Transformer(str(bases / base)), *modules], device="cpu", **settings
        )
        model.save(str(folder), create_model_card=False, safe_serialization=safe)
        return folder

    return saved


def library(st, folder):
    return st.SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def test_every_pooling_and_module(st, save):
    folders = [
        save(st.Pooling(WIDTH, st.Pooling.POOLING_MODES[::-1])),
        save(st.Pooling(WIDTH, "lasttoken"), st.Normalize(), base="decoder", truncate_dim=5),
        save(
            st.Dense(WIDTH, 12, module_input_name="token_embeddings", use_residual=True),
            st.Normalize("token_embeddings"),
            st.Pooling(12),
            st.Dense(12, 12, bias=False, activation_function=torch.nn.PReLU(), use_residual=True),
            st.Dropout(0.5),
            st.LayerNorm(12),
            st.Dense(12, 7, activation_function=torch.nn.SiLU()),
            safe=False,
        ),
    ]
    with serving(*folders) as server:
        for folder in folders:
            same(embed(server, folder), library(st, folder).encode(TEXTS))
        cut = library(st, folders[1]).encode(TEXTS, truncate_dim=3, normalize_embeddings=True)
        same(embed(server, folders[1], dimensions=3), cut)
        with pytest.raises(openai.BadRequestError, match="only 5 `dimensions`"):
            embed(server, folders[1], dimensions=6)


def test_files_in_the_older_form(st, save):
    folder = save(st.Pooling(WIDTH), base="decoder")
    flags = {f"pooling_mode_{name}": True for name in ("lasttoken", "max_tokens", "cls_token")}
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": WIDTH, "pooling_mode_mean_tokens": False} | flags)
    )
    (folder / TRANSFORMER).unlink()
    amend(
        folder / "sentence_roberta_config.json",
        max_seq_length=20,
        do_lower_case=True,
        tokenizer_args={"add_bos_token": False, "add_eos_token": True},
    )
    texts = [*TEXTS, "A</s>B"]
    with serving(folder) as server:
        same(
            embed(server, folder, texts, truncate_prompt_tokens=-1),
            library(st, folder).encode(texts),
        )


def test_a_model_with_no_such_files_is_pooled_as_the_library_would(st, bases):
    folders = [bases / "encoder", bases / "decoder"]
    with serving(*folders, task="embed") as server:
        for folder in folders:
            same(embed(server, folder), library(st, folder).encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_named_prompts(st, save, include_prompt):
    pooling = st.Pooling(WIDTH, st.Pooling.POOLING_MODES, include_prompt=include_prompt)
    folder = save(pooling, prompts=PROMPTS | {"none": ""}, default_prompt_name="Clustering")
    theirs = library(st, folder)
    with serving(folder) as server:
        for fields, expected in (
            ({}, theirs.encode(TEXTS)),
            ({"prompt_name": None, "input_type": "classification"}, theirs.encode(TEXTS)),
            ({"prompt_name": "none"}, theirs.encode(TEXTS, prompt_name="none")),
            ({"prompt_name": "query"}, theirs.encode(TEXTS, prompt_name="query")),
            ({"input_type": "search_query"}, theirs.encode_query(TEXTS)),
            ({"input_type": "passage"}, theirs.encode_document(TEXTS)),
            ({"input_type": "clustering"}, theirs.encode(TEXTS, prompt_name="Clustering")),
        ):
            same(embed(server, folder, **fields), expected)
        for given, fields, param in (
            ("a", {"prompt_name": "other"}, "prompt_name"),
            ("a", {"prompt_name": 1}, "prompt_name"),
            ("a", {"input_type": "other"}, "input_type"),
            ([5, 6], {"prompt_name": "query"}, "input"),
        ):
            with pytest.raises(openai.BadRequestError) as caught:
                embed(server, folder, given, **fields)
            assert caught.value.param == param


def test_cross_encoders(st, bases, save, tmp_path):
    plain = st.CrossEncoder(
        str(bases / "scorer"),
        activation_fn=torch.nn.Softplus(),
        prompts=PROMPTS,
        default_prompt_name="query",
        local_files_only=True,
    )
    plain.save(str(tmp_path / "plain"), create_model_card=False)
    amend(tmp_path / "plain" / TRANSFORMER, do_lower_case=True)
    scoring = st.Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    pooled = save(st.Pooling(WIDTH, "cls"), st.LayerNorm(WIDTH), scoring, kind=st.CrossEncoder)
    with serving(tmp_path / "plain", pooled) as server:
        for folder in (tmp_path / "plain", pooled):
            body = {"model": folder.name, "query": "When", "documents": TEXTS}
            results = server.http.post("/v1/rerank", json=body).json()["results"]
            ours = [x["relevance_score"] for x in sorted(results, key=lambda x: x["index"])]
            theirs = st.CrossEncoder(str(folder), local_files_only=True)
            same(ours, theirs.predict([("When", text) for text in TEXTS]))
        body = {"model": "plain", "query": "a", "documents": ["b"], "prompt_name": "document"}
        (result,) = server.http.post("/v1/rerank", json=body).json()["results"]
        same(result["relevance_score"], plain.predict(("a", "b"), prompt_name="document"))


def test_what_cannot_be_followed_is_refused_by_name(st, save, tmp_path):
    whole = save(st.Pooling(WIDTH), st.Dense(WIDTH, 4))
    first, *rest = json.loads((whole / "modules.json").read_text())
    library_module = {"type": "sentence_transformers.models.WeightedLayerPooling", "path": "x"}
    message = {"message": {"method": "forward", "method_output_name": "last_hidden_state"}}
    for file, change, named in (
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"default_prompt_name": "lost"}, "`lost`"),
        (MODEL, {"truncate_dim": "few"}, "truncate_dim"),
        (TRANSFORMER, {"modality_config": message}, "modality_config.message"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (TRANSFORMER, {"query_length": 8}, "query_length"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "config_args.is_causal"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "text.padding"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"temperature": 2}, "`temperature` of `Pooling`"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "own.Tanh"),
        ("2_Dense/config.json", {"use_residual": True}, "residual.weight"),
        ("modules.json", [first, library_module, *rest], "WeightedLayerPooling"),
        ("modules.json", [first | {"type": "own.Transformer"}, *rest], "own.Transformer"),
        ("modules.json", [first | {"path": "0_Transformer"}, *rest], "0_Transformer"),
        ("modules.json", [first, rest[1]], "no `sentence_embedding` before it"),
        ("modules.json", {"a": 1}, "modules.json cannot be read"),
    ):
        folder = shutil.copytree(whole, tmp_path / "changed", dirs_exist_ok=True)
        if file == "modules.json":
            (folder / file).write_text(json.dumps(change))
        else:
            amend(folder / file, **change)
        with pytest.raises(ConfigError, match=named):
            load(folder)
    (folder / "config.json").unlink()
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.StaticEmbedding"}]')
    with pytest.raises(ConfigError, match="StaticEmbedding"):
        load(folder)


def test_the_tokenizers_own_settings(st, bases, tmp_path):
    folder = shutil.copytree(bases / "scorer", tmp_path / "left")
    names = ["input_ids", "attention_mask"]
    amend(folder / "tokenizer_config.json", truncation_side="left", model_input_names=names)
    documents = ["tide", "x" * 80_000 + " the end"]
    body = {"query": "When", "documents": documents, "truncate_prompt_tokens": -1}
    with serving(folder) as server:
        results = server.http.post("/v1/rerank", json=body).json()["results"]
    ours = [x["relevance_score"] for x in sorted(results, key=lambda x: x["index"])]
    theirs = st.CrossEncoder(str(folder), local_files_only=True)
    same(ours, theirs.predict([("When", text) for text in documents]))


def test_robertas_positions_begin_after_its_padding(bases, tmp_path):
    folder = shutil.copytree(bases / "encoder", tmp_path / "roberta")
    amend(folder / "config.json", model_type="roberta", pad_token_id=1)
    assert load_model_info(str(folder)).context_length == 62
    assert load_model_info(str(folder), context_length=64).context_length == 64
