"""The template translator: transformers' bytes, or a clean refusal.

These differences are known, and are kept out of the count:

- In a list, tuple or dict that the template builds, undefined becomes none.
- A whole float that the template computes or puts in one of those may reach a filter as an integer.
- Jinja2 runs a loop's `else` if no turn got to the end of its body, and we only if there was none.
"""

import re
import warnings

from transformers.utils.chat_template_utils import _compile_jinja_template

from fuzz.choices import Choices, Fault
from tokenlane.processors.templates.renderer import OverLimit, Template, TemplateError

VARIABLES = {
    "s": " a<b> 'é\"\n😀 ",
    "n": 3,
    "f": 1.0,
    "l": ["b", "a", "", "B"],
    "d": {"z": 1, "items": [2.0, None], "a": {"b": "c"}, "on": True, "tiny": 1e-07},
    "messages": [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": {}}]},
        {"role": "user", "content": [{"type": "text", "text": "a\tb"}]},
    ],
}


def _each(form: str, words: str) -> list[str]:
    return [form.replace("@", word) for word in words.split()]


# Mostly well typed, since a template that Jinja2 fails on proves little.
RULES = {
    "block": ["«statement»", "«statement»«statement»", "«statement»«space»«block»"],
    "space": ["", " ", "\n", "\n  ", "\r\n", "{# c #}", "{#- c -#}", "{% raw %}{{ }}{% endraw %}"],
    "statement": [
        *("a", "{{ x }}", "{{ ns.v }}", "{{- «any» -}}", *["{{ «any» }}"] * 6),
        "{% if «any» %}«block»{% endif %}",
        "{%- if «bool» -%}«block»{% elif «any» %}«block»{%+ else %}«block»{% endif %}",
        "{% for x in «iterable» %}«turn»«block»{% endfor %}",
        "{% for x in «iterable» if «bool» %}«count»{% else %}«block»{% endfor %}",
        "{% for k, x in «dict».items() %}{{ k }}«turn»{% endfor %}",
        "{% set x = «any» %}",
        "{% set ns.v = «any» %}",
        "{% set x, y = «any», «any» %}",
        "{% set x %}«block»{% endset %}",
        "{% filter trim %}«block»{% endfilter %}",
        "{% with x = «any» %}«block»{% endwith %}",
        "{% generation %}«block»{% endgeneration %}",
        "{% macro m(x, y=«any») %}«block»{{ y }}{% endmacro %}{{ m(«any») }}",
    ],
    "turn": [
        "«count»",
        *_each("{% if «bool» %}{% @ %}{% endif %}{{ x }}", "break continue"),
        *_each("{% with y = 1 %}{% @ %}{% endwith %}", "break continue"),
    ],
    "item": ["0", "(«any»)|default(0)"],
    "count": [
        *_each("{{ loop.@ }}", "index index0 first last length revindex previtem nextitem depth"),
        *("{{ x }}", "{{ loop.cycle('a', 'b') }}", "{{ loop.changed(x) }}"),
    ],
    "any": [
        *("x", "none", "nothing", "ns.v", *["«str»"] * 3, "«int»", "«float»", "«bool»"),
        *("«list»", "«dict»", "«list»[«int»]", "«dict»[«str»]", "«dict».get(«str»)"),
        *_each("«dict».@", "z a on tiny role content missing"),
        *_each("(«any» @ «any»)", "and or"),
        *_each("«list»|@", "first last"),
        *("(«any» if «any» else «any»)", "(«any» if «bool»)", "(«any»)|default(«any»)"),
        *("(«any»)|default(«any», true)", "(«item», «item»)"),
    ],
    "iterable": ["l", "«list»", "«dict»", "«str»", "range(«int»)", "nothing", "«dict».values()"],
    "str": [
        *("s", "''", "'a'", "'z'", "'items'", "'\\n'", "'\\x00\\x7f'", "'{{'", "messages[0].role"),
        *("(«str» + «str»)", "((«any») ~ («any»))", "(«str» * «int»)", "('%s' % («item»,))"),
        *("«str»[«int»]", "«str»[«int»:]", "«str»[«int»:«int»]", "«str»[::-1]"),
        *_each("(«str»|@)", "trim upper lower title capitalize indent(2) e safe"),
        *_each("«str».@()", "strip lstrip title upper"),
        *_each("((«any»)|@)", "string tojson tojson(indent=2)"),
        *("«str».replace(«str», «str»)", "(«list»|join(«str»))", "'{}'.format(«any»)"),
    ],
    "int": [
        *("0", "1", "2", "n", "(-1)", "(-5)", "(-«int»)"),
        *_each("(«int» @ «int»)", "+ - * // %"),
        *_each("(«@»|length)", "str list dict"),
        *("(«int» ** 2)", "((«any»)|int)", "«str».find(«str»)", "(«int» + «bool»)"),
    ],
    "float": [
        *("f", "0.5", "2.0", "1e22", "d.tiny", "(«int» / «int»)", "(«float»|round(1))"),
        *_each("(«float» @ «int»)", "+ * // %"),
        "((«any»)|float)",
    ],
    "bool": [
        *("true", "false", "(not «any»)", "(«int» < «int» <= «int»)", "(«str» < «str»)"),
        *_each("((«any») @ («any»))", "== !="),
        *_each("((«any») in «@»)", "list dict"),
        *("(«str» not in «str»)", "«str».startswith(«str»)"),
        *_each("((«any») is @)", "defined none string mapping iterable sequence number true"),
        *_each("((«any») is @)", "false boolean undefined"),
        *_each("(@ is float)", "f n s nothing"),
        *_each("(@ is integer)", "f n d.on none"),
    ],
    "list": [
        *("l", "[]", "messages", "d['items']", "[«item»]", "[«item», «item»]", "(«list» + «list»)"),
        *("«list»[«int»:]", "«list»[:«int»]", "«list»[::-1]", "«list»[«int»:«int»:-1]"),
        *("«str».split()", "«str».split(«str»)", "(«iterable»|list)", "(«dict»|dictsort)"),
        *_each("(«list»|@|list)", "sort unique reverse select map('string') reject('none')"),
        *("(«list»|selectattr('role', 'eq', 'user')|list)", "(«dict»|items|list)"),
    ],
    "dict": [
        *("d", "{}", "d.a", "messages[1]", "messages[-1]", "{'z': «item», 'a': «item»}"),
        *("{«str»: «item»}", "dict(z=«item», a=1)"),
    ],
}


def check(choices: Choices) -> str:
    choices.subject = body = choices.expand(RULES, "block", 2 + choices.below(6))
    source = "{% set ns = namespace(v=0) %}" * ("ns." in body) + body
    try:
        rendered = Template(source).render(VARIABLES)
    except (TemplateError, OverLimit):
        rendered = None
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = _compile_jinja_template.__wrapped__(source).render(**VARIABLES)
    except Exception:
        return "Jinja2 fails"
    if re.search(r"(?i)\b0x[0-9a-f]{8}|Markup\(", expected):
        return "prints a Python object"
    if rendered is not None and rendered != expected:
        if _without_floats(rendered) == _without_floats(expected):
            return "a whole float differs"
        raise Fault("other bytes", expected, rendered)
    return "refused" if rendered is None else "same"


def _without_floats(text: str) -> str:
    return text.replace(".0", "")
