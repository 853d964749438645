"""Tiny models whose only tokenizer file is SentencePiece's."""

import json
import random

import sentencepiece

TEXT = "the tide is low high at noon in a harbor of Osk and then it turns 12 30 é <b> [x] :"
WORDS = TEXT.split()
# As Llama's was trained. The library's own defaults normalize text and have no byte fallback.
AS_LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def save_pieces(folder, config=None, spare=0, **options):
    """Returns the library's own tokenizer. The model has `spare` more ids than that."""
    chance = random.Random(0)
    lines = (" ".join(chance.choices(WORDS, k=9)) for _ in range(300))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines,
            model_writer=file,
            vocab_size=90 + 256 * options.get("byte_fallback", False),
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
            **options,
        )
    own = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    model = {"model_type": "llama", "vocab_size": own.vocab_size() + spare}
    (folder / "config.json").write_text(json.dumps(model))
    if config is not None:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return own
