"""Our rendering against transformers', byte for byte."""

import json

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from support.conversations import AWKWARD, RICH, TIDE, assistant, call, result, system, user
from support.shared import template_names, template_source
from tokenlane.processors.templates.renderer import Template, TemplateError

ARGUMENTS = {
    "ratio": 1.0,
    "tiny": 1e-07,
    "huge": 1e22,
    "mode": AWKWARD,
    "tag": None,
    "on": True,
    "items": [{"x": False, "y": 2.0}, AWKWARD],
    "extra": {"Z": -0.0, "a": {}},
}


def conversations():
    thought = dict.fromkeys(("reasoning_content", "thinking"), f"Hmm.{AWKWARD}")
    yield [user("Hi")], None
    yield [system(AWKWARD), user(AWKWARD), assistant(AWKWARD), user("")], None
    yield (
        [user("a"), assistant("<think>\nb\n</think>\n\nc"), user("d"), assistant("e", **thought)],
        None,
    )
    yield [user([{"type": "text", "text": AWKWARD}, {"type": "image"}])], None
    yield [system("Be brief."), user("Hi")], [TIDE]
    yield [user("Hi")], [TIDE, RICH]
    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS), {}):
        for count in (1, 2):
            ids = [f"abcdefgh{index}" for index in range(count)]
            calls = [call("plan", arguments, id) for id in ids]
            results = [result(AWKWARD, id) for id in ids]
            yield [user("Go"), assistant("", tool_calls=calls, **thought), *results], [TIDE]
            yield (
                [user("Go"), assistant("Ok", tool_calls=calls), *results, assistant("Done")],
                [TIDE],
            )


def assert_same(source, variable_sets):
    ours, theirs, compared = Template(source), _compile_jinja_template(source), 0
    for variables in variable_sets:
        try:
            expected = theirs.render(**variables)
        except Exception:
            continue
        # Some print the time, to the second.
        assert (rendered := ours.render(variables)) == expected or rendered == theirs.render(
            **variables
        )
        compared += 1
    assert compared


@pytest.mark.parametrize(
    "name",
    template_names(),
)
def test_publishers_templates(name):
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "documents": None}
    assert_same(
        template_source(name),
        (
            {"messages": messages, "tools": tools, **tokens, **switches}
            for messages, tools in conversations()
            for switches in (
                {"add_generation_prompt": True},
                {"add_generation_prompt": True, "enable_thinking": False},
                {"add_generation_prompt": False, "enable_thinking": True, "thinking": True},
            )
        ),
    )


@pytest.mark.parametrize(
    "source",
    [
        "{{ d|tojson }} {{ d.ratio|tojson }} {{ d.tiny }} {{ 'x' ~ d.huge }}",
        "{{ d.extra.Z|string }}",
        "{{ d|tojson(indent=2, ensure_ascii=true, sort_keys=true) }} {{ 1.0|tojson }}",
        "{{ d }} {{ d['items'] }} {{ d.tag }} {{ d.on }} {{ nothing }}|{{ nothing|trim }}|",
        "{{ none is iterable }} {{ s is sequence }} {{ d is sequence }} {{ nothing is iterable }}",
        "{{ s|trim }}|{{ s.strip() }}|{{ s.split() }}|{{ s|indent(2) }}|{{ s|title }}",
        "{{ s.rsplit('b', 1)[-1] }} {{ s.partition('&')[2] }} {{ s.removeprefix(' ') }}",
        "{{ s.index('b') }} {{ '%s: %05.1f' % ('a', 2) }} {{ '{}!'.format(7 % 4) }}",
        "{% for k, v in d.items() if v %}{{ loop.index }}{{ k }}{% else %}-{% endfor %}",
        "{% for k, v in d|dictsort %}{{ loop.cycle('a', 'b') }}{{ k }}{% endfor %}",
        "{% for x in range(9) %}{% if x < 2 %}{% continue %}{% elif x > 4 %}{% break %}{% endif %}"
        "{{ x }}{% endfor %}",
        "{{ d['items']|select('mapping')|map(attribute='y')|list }} {{ []|first is undefined }}",
        "  {% if true %}\n  a\n  {%+ endif %}\n{# c #}\n{% raw %}{{ b }}{% endraw +%}\n",
        "{% generation %}\n{% set x = 1 %}a{% endgeneration %}{{ x }}",
        "{% set x | upper %}a{{ 1 }}{% endset %}{{ x }}{% filter trim %} b {% endfilter %}",
        "{% macro m(a, b=2) %}{{ a }}{{ b }}{{ caller(3) }}{% endmacro %}"
        "{% call(c) m(1) %}{{ c }}{% endcall %}",
        "{% set ns = namespace(a=[]) %}{% set ns.a = ns.a + [1] %}"
        "{% set p, q = 1, 2 %}{{ ns.a, q }}",
        "{{ {'a': {'b': -1}}['a'].b }} {{ s[1:4] }} {{ s[::-1] }}",
        "{% for k in ['items', 'values', 'Z'] %}{{ k in d }}{{ k not in d.extra }}{% endfor %}",
        "{{ 'keys' in d }} {{ 'get' not in d }} {{ 'items' in d }} {{ 'pop' in 'popular' }}",
        "{{ '<' + s|safe + s }} {{ s|e + '&' }}",
        "{{ 'a' if false }} {{ '\\x41\\d' }}",
    ],
)
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_constructs_that_minijinja_alone_gets_wrong(source):
    assert_same(source, [{"d": ARGUMENTS, "s": AWKWARD}])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if x %}", "line 2: Unexpected end of template"),
        ("a\n\n{% include 'other' %}", "line 3: `{% include %}` is not supported"),
        ("{% shout %}", "unknown tag 'shout'"),
    ],
)
def test_a_template_that_cannot_be_compiled_names_the_construct(source, message):
    with pytest.raises(TemplateError, match=message):
        Template(source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('no such role') }}", "no such role"),
        ("\n\n{{ 'a' + items }}", "template:3"),
        ("{{ items.append(1) }}", "unsafe"),
        ("{{ items.__class__.__name__.upper() }}", "undefined"),
    ],
)
def test_failures_while_rendering(source, message):
    items = ["secret"]
    with pytest.raises(TemplateError, match=message) as failure:
        Template(source).render({"items": items})
    assert items == ["secret"]
    assert "secret" not in str(failure.value)
