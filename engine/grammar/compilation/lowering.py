"""Compiles a constraint's grammar, mending what xgrammar gets wrong about JSON on the way."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import xgrammar

from tokenlane.engine.grammar.compilation.any_order import ANY_ORDER, MarkedObjects, parameter_rules
from tokenlane.engine.grammar.compilation.long_integers import with_long_integers
from tokenlane.engine.grammar.compilation.printing import printed, without_unused_rules
from tokenlane.engine.grammar.compilation.whitespace import as_printed

# Up to this length, a string's characters and escapes are counted exactly. Each one counted costs
# 10 to 40 ms of compiling; counting them any other way costs 20 ms or more for every mask.
_EXACT_LENGTH = 40
_COUNTING_BUDGET = 6_000_000  # characters counted in one grammar, times the vocabulary's size
_USUAL_WHITESPACE = 16  # A structural tag that sets another limit gets what it asks for.
_CHARACTER = r'[^"\\\x00-\x1f]'
_COUNTED = re.compile(r'^(\w+) ::= \(\("\\"" \w+_characters\{(\d+), (-?\d+)\} "\\""\)\).*$', re.M)
_ATOM = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\w+\{0, -?\d+\}')
_RULE = re.compile(r"^([^\s\[]+)(?:\[.*?\])? ::= (.*)$", re.M)
_ALIAS = re.compile(r"^(\S+) ::= \(\(([\w.-]+)(\{\d+, -?\d+\})?\)\)(?: \(=.*)?$", re.M)
_SOURCE_PLACE = re.compile(r"\[[\d:]+\] \S+:\d+: |Check failed: \(.*?\) is false: ")


class Refused(Exception):
    """The grammar is at fault."""


def compile_grammar(
    grammar: bytes, tokenizer: xgrammar.TokenizerInfo, *, compact_json: bool = False
) -> xgrammar.CompiledGrammar:
    return compile_tag(
        lower_grammar(grammar, tokenizer.vocab_size, compact_json=compact_json), tokenizer
    )


def compile_tag(
    tag: str, tokenizer: xgrammar.TokenizerInfo, *, lazy: bool = False
) -> xgrammar.CompiledGrammar:
    """Of a mended tag. With `lazy`, each mask is computed when it is first needed."""
    compiler = xgrammar.GrammarCompiler(
        tokenizer, max_threads=1, cache_enabled=False, enable_dynamic_compilation=lazy
    )
    with _refusing():
        compiled: xgrammar.CompiledGrammar = compiler.compile_structural_tag(tag)
    return compiled


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Refused(_SOURCE_PLACE.sub("", str(error)).strip().partition("\n")[0][:300]) from None


def lower_grammar(grammar: bytes, vocab_size: int, *, compact_json: bool = False) -> str:
    """The mended structural tag, in JSON."""
    with _refusing():
        lowered = _Lowering(compact_json, vocab_size).lower(msgspec.json.decode(grammar))
    return json.dumps({"type": "structural_tag", "format": lowered})


class _Lowering:
    def __init__(self, compact_json: bool, vocab_size: int) -> None:
        self._compact_json = compact_json
        self._countable = _COUNTING_BUDGET // vocab_size
        self._schemas: dict[str, Any] = {}  # A tool's schema stands in several places.
        self._checked: set[str] = set()

    def lower(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.lower(item) for item in node]
        if not isinstance(node, dict):
            return node
        is_ebnf = node.get("type") == "grammar" and node.get("syntax", "ebnf") == "ebnf"
        if is_ebnf and (ebnf := str(node.get("grammar"))) not in self._checked:
            _check_repeats(rules := str(xgrammar.Grammar.from_ebnf(ebnf)))
            _check_can_finish(rules)
            self._checked.add(ebnf)
        if node.get("type") == "regex":
            xgrammar.Grammar.from_regex(
                str(node.get("pattern"))
            )  # It refuses what `Regex` ignores.
            # As an automaton. As rules, `([a-z]+ ?)+` compiles at once and takes 200 ms a mask.
            pattern = json.dumps(node["pattern"], ensure_ascii=False)
            return {"type": "grammar", "grammar": f"root ::= Regex({pattern})"}
        if node.get("type") != "json_schema" and ANY_ORDER not in node:
            return {key: self.lower(value) for key, value in node.items()}
        if (key := json.dumps(node)) not in self._schemas:
            self._schemas[key] = self._parameters(node) if ANY_ORDER in node else self._value(node)
        return self._schemas[key]

    def _parameters(self, node: Any) -> Any:
        if ebnf := parameter_rules(node, self.lower):
            return {"type": "grammar", "grammar": ebnf}
        return self.lower({key: value for key, value in node.items() if key != ANY_ORDER})

    def _value(self, node: Any) -> Any:
        objects = MarkedObjects(node["json_schema"])
        if node["style"] == "json" and not node.get("excludes"):
            return {
                "type": "grammar",
                "grammar": without_unused_rules(self._as_ebnf(node, objects)),
            }
        if not objects.found:
            return node
        tag = {"type": "structural_tag", "format": node | {"json_schema": objects.schema}}
        ebnf = objects.reordered(printed(xgrammar.Grammar.from_structural_tag(tag)))
        return {"type": "grammar", "grammar": without_unused_rules(ebnf)}

    def _as_ebnf(self, node: Any, objects: MarkedObjects) -> str:
        """A structural tag can neither turn whitespace off nor count escapes."""
        compact = self._compact_json
        convert = partial(
            xgrammar.Grammar.from_json_schema,
            any_whitespace=not compact,
            separators=(",", ":") if compact else None,
            max_whitespace_cnt=None if compact else node["max_whitespace_cnt"],
            any_order=bool(node.get("any_order")),
        )
        ebnf = with_long_integers(objects.schema, lambda text: str(convert(text)))
        if not compact and node["max_whitespace_cnt"] == _USUAL_WHITESPACE:
            ebnf = as_printed(ebnf)
        ebnf = objects.reordered(ebnf)
        if "$defs" in node["json_schema"]:  # Only a schema that holds itself can fail to end.
            _check_can_finish(ebnf)
        # Our patterns are over JSON text already. xgrammar's own filter would bar their escapes.
        ebnf = re.sub(r", json_string=true\)$", ")", ebnf, flags=re.M)
        # Its length-limited strings forbid `\n` and allow a raw tab.
        strings: dict[str, str] = {}

        def mend(rule: re.Match[str]) -> str:
            least, most = int(rule[2]), int(rule[3])
            if (name := f"counted_{least}_{most + 1}") not in strings:
                strings[name] = f"{name} ::= {self._counted_string(least, most)}\n"
            return f"{rule[1]} ::= {name}"

        return _COUNTED.sub(mend, ebnf) + "".join(strings.values())

    def _counted_string(self, least: int, most: int) -> str:
        """`most` is -1 if there is no limit."""
        counts, counted = f"{{{least},{most if most >= 0 else ''}}}", max(least, most)
        unescaped = f'"\\"" {_CHARACTER}{counts} "\\""'
        if counted > _EXACT_LENGTH:  # After an escape, only the check of the finished value counts.
            start = f"{_CHARACTER}{{0,{most - 1 if most > 0 else ''}}}"
            return f'{unescaped} | "\\"" {start} "\\\\" basic_escape basic_string_sub'
        if counted > self._countable and most >= 0:
            return unescaped
        self._countable -= counted
        pattern = rf'"({_CHARACTER}|\\["\\/bfnrt]){counts}"'
        return f"Regex({json.dumps(pattern)})"


def _check_repeats(ebnf: str) -> None:
    """xgrammar overflows its stack on a rule like `a ::= a{1,}`, also by way of others."""
    aliases = {name: (target, count) for name, target, count in _ALIAS.findall(ebnf)}
    while aliases:
        name, path = next(iter(aliases)), {}
        while name in aliases:
            target, path[name] = aliases.pop(name)
            name = target
        if name in path and any(list(path.values())[list(path).index(name) :]):
            raise Refused(f"the rule `{name:.80}` is nothing but a repeat of itself")


def _check_can_finish(ebnf: str) -> None:
    """Of a grammar as xgrammar prints it: each rule is a choice among sequences of atoms."""
    pending = {
        name: [
            set(re.findall(r"(?<![\w{-])[A-Za-z_][\w.-]*", choice))
            for choice in _ATOM.sub("", body).partition("(=")[0].split("|")
        ]
        for name, body in _RULE.findall(ebnf)
    }
    changed = True
    while changed:
        changed = False
        for name in reversed(list(pending)):
            if any(pending.keys().isdisjoint(choice) for choice in pending[name]):
                del pending[name]
                changed = True
    if "root" in pending:
        raise Refused("it allows nothing, since it can never end")
