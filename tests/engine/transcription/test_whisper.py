"""Whisper in its engine and in a server, against transformers' own transcription."""

import base64
import signal
from concurrent.futures import ThreadPoolExecutor
from difflib import SequenceMatcher

import numpy as np
import pytest
import torch
import transformers
import yaml

from support.models import SMOL, served
from support.servers import in_thread, launched, metric, wait_for
from support.sounds import WHISPER, beeps, silence, sound_file, speech, words_in
from support.steered import EXECUTOR
from tokenlane.engine.local.messages import Abort, Load, LocalOptions, Transcribe
from tokenlane.engine.transcription.loader import load_transcription_engine
from tokenlane.model_files import load_model_info
from tokenlane.pipeline.audio.window import SAMPLE_RATE, Window

PLEA = "Please open the window before you leave."
STORY = f"""{PLEA} We are going to the market on Monday morning. The children are playing in the
garden. Nobody knows the answer to this question. I would like a cup of coffee with milk. They have
lived in this city for many years. Our company is looking for new people. He forgot his telephone
in the kitchen. The river runs through the middle of the village. Music makes everyone feel much
better. The president will speak on television tonight. There is a beautiful picture on the wall.
My mother is reading an interesting story. We need more information about the project. A little
yellow bird was singing outside. The doctor told him to drink more water. I cannot remember where I
put my money. This restaurant serves wonderful food. Her family travels to the mountains every
summer. The police officer stopped the traffic.""".replace("\n", " ")
ONE_THREAD = {"threads": 1}  # Two would wait for each other on a busy machine.


@pytest.fixture(scope="module")
def whisper():
    return load_model_info(WHISPER)


@pytest.fixture(scope="module")
def server(whisper):
    with in_thread(served(whisper, name="ears", executor=ONE_THREAD), start=True) as server:
        yield server


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def transcribe(server, samples, **fields):
    return server.client.audio.transcriptions.create(
        file=sound_file(samples, "wav", "pcm_f32le"),
        model="ears",
        response_format="verbose_json",
        **fields,
    )


def features(samples, bins=80):
    extract = transformers.WhisperFeatureExtractor(feature_size=bins)
    return extract(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features


def reference(info, samples, **options):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(info.folder)
    ids = model.generate(features(samples), **options)[0].tolist()
    return info.vocabulary.decode(ids, skip_special_tokens=True).strip()


def test_the_text_is_transformers_and_its_times_are_the_speechs(server, whisper):
    samples = np.concatenate([silence(0.8), speech(PLEA), silence(3), speech("Good morning.")])
    result = transcribe(server, samples, timestamp_granularities=["word"])
    assert result.text == reference(whisper, samples, language="en")
    assert words_in(result.text)[:7] == words_in(PLEA) and result.language == "english"
    second = 3.8 + len(speech(PLEA)) / SAMPLE_RATE
    assert [x.start for x in result.segments] == pytest.approx([0.8, second], abs=0.3)
    times = [time for word in result.words for time in (word.start, word.end)]
    assert times == sorted(times) and times[-1] <= result.duration
    assert metric(server, "generation_tokens_total") > len(result.words)


@pytest.mark.parametrize(
    ("bins", "multilingual"), [(128, True), pytest.param(80, False, marks=pytest.mark.slow)]
)
def test_other_shapes_decode_as_in_transformers_and_in_a_batch(
    whisper, tmp_path, bins, multilingual
):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        vocab_size=51866 if multilingual else 51864,
        num_mel_bins=bins,
        d_model=8,
        max_target_positions=16,
        init_std=0.5,
        **{f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()},
    )
    torch.manual_seed(0)
    (model := transformers.WhisperForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    control = {x.content: i for i, x in whisper.tokenizer.get_added_tokens_decoder().items()}
    load = Load(
        source=str(tmp_path),
        folder=str(tmp_path),
        context_length=16,
        options=LocalOptions(device="cpu", max_sequences=2),
        languages=["de"] * multilingual,
        control_tokens=control,
    )
    engine, _ = load_transcription_engine(load)
    sounds, heard = [beeps(1), beeps(2), beeps(3), beeps(4)], {}
    for index, samples in enumerate(sounds):
        engine.handle(Transcribe(index, Window(samples=samples.tobytes(), prompt=(7,) * index)))
    engine.handle(Abort(3))
    while engine.busy:
        heard |= dict(engine.step().windows)
    assert sorted(heard) == [0, 1, 2]
    names = ["startoftranscript", *["de", "transcribe"] * multilingual, "notimestamps"]
    for index, tokens in heard.items():
        earlier = [control["<|startofprev|>"], *[7] * index] if index else []
        prompt = earlier + [control[f"<|{name}|>"] for name in names]
        ids = torch.tensor([prompt + tokens.token_ids[:-1]])
        with torch.inference_mode():
            logits = model(features(sounds[index], bins), decoder_input_ids=ids).logits[0]
        text = logits[len(prompt) - 1 :, : control["<|endoftext|>"]]
        assert tokens.token_ids == text.argmax(1).tolist()
        assert len(prompt) + len(tokens.token_ids) == 16 and not tokens.complete
        assert len(tokens.times) == len(tokens.token_ids) + 1


@pytest.mark.slow
@pytest.mark.parametrize("text", [STORY, STORY.replace(".", "").lower()], ids=["pauses", "none"])
def test_long_speech_loses_and_repeats_no_words(server, text):
    result = transcribe(server, speech(text))
    assert len({segment.seek for segment in result.segments}) > 1
    matcher = SequenceMatcher(None, words_in(text), words_in(result.text), autojunk=False)
    assert not {kind for kind, *_ in matcher.get_opcodes()} & {"delete", "insert"}
    assert matcher.ratio() > 0.9


@pytest.mark.slow
def test_a_sentence_that_is_repeated_is_written_each_time(server):
    assert transcribe(server, speech(f"{PLEA} " * 16)).text.count("window") == 16


@pytest.mark.slow
def test_a_short_request_passes_a_long_one(server):
    with ThreadPoolExecutor() as threads:
        steps = metric(server, "engine_steps_total")
        long = threads.submit(transcribe, server, np.tile(speech(STORY), 3))
        wait_for(lambda: metric(server, "engine_steps_total") > steps)
        assert transcribe(server, speech(PLEA)).text == PLEA
        assert not long.done()
        assert long.result().text.count("window") == 3


@pytest.mark.slow
def test_a_checkpoint_for_english_alone():
    info = load_model_info(f"{WHISPER}.en")
    with in_thread(served(info, name="ears", executor=ONE_THREAD), start=True) as server:
        assert transcribe(server, speech(PLEA)).text == reference(info, speech(PLEA))


@pytest.mark.slow
def test_the_step_works_beside_a_preprocess_pool_and_after_a_reload(tmp_path):
    def deploy(template):
        chain = [{"transcribe_audio": {"template": template}}, "default"]
        chat = {"source": SMOL, "name": "m", "executor": EXECUTOR, "input": {"chat": chain}}
        models = [chat, {"source": WHISPER, "executor": ONE_THREAD}]
        file.write_text(yaml.safe_dump({"models": models, "preprocess": {"workers": 1}}))

    def prompt():
        tokens = server.http.post("/tokenize", json={"model": "m", "messages": messages}).json()
        return server.http.post("/detokenize", json=tokens | {"model": "m"}).json()["prompt"]

    data = base64.b64encode(sound_file(speech(PLEA), "mp3", "libmp3lame")).decode()
    part = {"type": "input_audio", "input_audio": {"data": data, "format": "mp3"}}
    file, messages = tmp_path / "deployment.yaml", [{"role": "user", "content": [part]}]
    deploy("Before: {transcript}")
    with launched(tmp_path, "-c", str(file)) as server:
        assert f"Before: {PLEA}" in prompt()
        deploy("After: {transcript}")
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: f"After: {PLEA}" in prompt(), 300)
        assert server.client.chat.completions.create(model="m", messages=messages).choices
        assert (tmp_path / "server.log").read_text().count(f"Loading {WHISPER}") == 1
