"""The vocabulary as grammars see it."""

from tokenlane.engine.local.messages import GrammarVocabulary
from tokenlane.pipeline.model import ModelInfo


def grammar_vocabulary(model: ModelInfo) -> GrammarVocabulary:
    """A special token that is no format's marker has no text, so no grammar can produce it."""
    markers = set(model.marker_tokens.values())
    hidden = model.vocabulary.special_ids - markers
    spell, templates = model.vocabulary.token_bytes, "".join(model.chat_templates.values())
    turn_markers = {
        token_id
        for token_id, token in model.tokenizer.get_added_tokens_decoder().items()
        if token.content.startswith(("<", "[")) and token.content in templates
    }
    return GrammarVocabulary(
        tokens=[b"" if i in hidden else spell(i) for i in range(model.vocab_size)],
        end_ids=sorted(model.end_token_ids),
        control_ids=sorted(i for i in (markers | turn_markers) - hidden if i < model.vocab_size),
    )
