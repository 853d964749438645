"""Constructs on which the fuzzer found other bytes than transformers'."""

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from tokenlane.processors.templates.renderer import Template, TemplateError

VARIABLES = {"s": "aé😀", "d": {"whole": 2.0, "tiny": 1e-07}, "n": 3}


@pytest.mark.parametrize(
    "source",
    [
        "{{ 1e22 }} {{ d.get('tiny') }} {{ d.tiny|default(0) }} {{ d.none or d.tiny }}",
        "{{ d.values()|list|last }} {{ '=' ~ d.get('tiny') ~ d.tiny|default(0) }}",
        "{{ d.get('whole')|tojson }} {{ d.whole|default(0)|string }} {{ (n / 1)|tojson }}",
        "{{ (d.whole if n else 0)|tojson }} {{ (d.none or 1.0)|tojson }} {{ (-d.whole)|string }}",
        "{% macro m(a, b=a, c=b ~ '!') %}{{ a }}{{ b }}{{ c }}{% endmacro %}"
        "{{ m(1) }} {{ m(1, 2) }} {{ m(1, c=none) }}",
        "{% macro m() %}{{ caller(1) }}{% endmacro %}{% call(a, b=a) m() %}{{ b }}{% endcall %}",
        "{% for c in s %}{{ loop.length }}{{ loop.revindex }}{{ loop.last }}{% endfor %}",
        "{% for c in s|upper %}{{ c }}{{ ',' if not loop.last }}{% endfor %}",
        "{% for c in [] %}{% else %}{% set n = 1 %}{{ n }}{% endfor %}{{ n }}",
        "{% filter trim %}{% set n = 1 %}{% endfilter %}"
        "{% set b %}{% set n = 2 %}{% endset %}{{ n }}",
        "{% for a in s %}{% for b in [] %}{% else %}{% continue %}{% endfor %}{{ a }}{% endfor %}.",
        "{% with a = 1 %}{% for c in s %}{{ c }}{% break %}{% endfor %}{% endwith %}",
    ],
)
def test_the_bytes_are_transformers(source):
    assert Template(source).render(VARIABLES) == _compile_jinja_template(source).render(VARIABLES)


@pytest.mark.parametrize("block", ["with a = 1", "filter trim", "set a"])
@pytest.mark.parametrize("jump", ["break", "continue"])
def test_a_jump_out_of_a_block_fails_only_the_chats_that_reach_it(block, jump):
    inner = f"{{% {block} %}}{{% if n %}}{{% {jump} %}}{{% endif %}}{{% end{block.split()[0]} %}}"
    template = Template("{% for c in s %}" + inner + "{{ c }}{% endfor %}")
    assert template.render({"s": "ab", "n": 0}) == "ab"
    with pytest.raises(TemplateError, match="line 1: a jump out of"):
        template.render({"s": "ab", "n": 1})
