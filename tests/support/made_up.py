"""Chat templates of families that do not exist, each with a syntax of its own."""

_FRAME = """\
{%- if tools %}<|im_start|>system
{{ tools|tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}THINK_OPEN{{ m.reasoning_content }}THINK_CLOSE{% endif %}
{%- if m.role != 'assistant' %}{{ m.content }}{% elif m.content %}TEXT{% endif %}
{%- if m.tool_calls %}OPEN{% for c in m.tool_calls %}
{%- set name, arguments = c.function.name, c.function.arguments %}CALL
{%- if not loop.last %}SEPARATOR{% endif %}{% endfor %}CLOSE{% endif %}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_EACH = "{% for k, v in arguments.items() %}"
_BARE = "{{ v if v is string else v|tojson }}"
_QUOTED = "{% macro q(v) %}{% if v is string %}<~>{{ v }}<~>{% elif v is mapping %}{{ '{' }}\
{% for k, x in v.items() %}{{ k }}:{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}\
{% elif v is sequence %}[{% for x in v %}{{ q(x) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"
_NESTED = "{% macro x(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}\
{% for k, y in v.items() %}<{{ k }}>{{ x(y) }}</{{ k }}>{% endfor %}{% elif v is sequence %}\
{% for y in v %}<li>{{ x(y) }}</li>{% endfor %}{% else %}{{ v|tojson }}{% endif %}{% endmacro %}"


def family(call, open="", separator="", close="", text="{{ m.content }}", think="<mull> </mull>"):
    def kept(framing):  # Jinja would trim a newline after a tag.
        return framing.replace("\n", "{{ '\\n' }}")

    opener, closer = think.split(" ", 1)
    parts = {"THINK_OPEN": opener, "THINK_CLOSE": closer, "TEXT": text, "OPEN": open}
    source = _FRAME
    for slot, part in (parts | {"CLOSE": close, "SEPARATOR": separator, "CALL": call}).items():
        source = source.replace(slot, kept(part))
    return _QUOTED + _NESTED + source


_OBJECT = '{"name": "{{ name }}", "arguments": {{ arguments|tojson }}}'
FAMILIES = {
    "renamed": family(f"<act>\n{_OBJECT}\n</act>", separator="\n"),
    "guillemets": family(f"«do»{_OBJECT}«/do»", think="«hm» «/hm»"),
    "fenced_words": family(f"@@do@@{_OBJECT}@@done@@", think="@@hm@@ @@aha@@"),
    "square": family(_OBJECT, "[ACTS][", ", ", "][/ACTS]", think="[MUSE] [/MUSE]"),
    "other_keys": family("<go>{{ {'tool': name, 'input': arguments}|tojson }}</go>"),
    "arguments_first": family("<go>{{ {'args': arguments, 'fn': name}|tojson }}</go>"),
    "compact_with_id": family(
        "<go>{{ {'ref': c.id, 'fn': name, 'with': arguments}|tojson(separators=(',', ':')) }}</go>"
    ),
    "id_last": family("<go>{{ {'name': name, 'arguments': arguments, 'id': c.id}|tojson }}</go>"),
    "wrapped": family("<go>{{ c|tojson }}</go>"),
    "name_as_key": family("{{ {name: arguments}|tojson }}", "<|acts|>[", ", ", "]<|/acts|>"),
    "numbered": family("<|do|>{{ loop.index }}. {{ name }}<|with|>{{ arguments|tojson }}<|od|>"),
    "id_first": family("<|do|>{{ c.id }}<|as|>{{ name }}<|with|>{{ arguments|tojson }}<|od|>"),
    "id_after": family('<run tool="{{ name }}" id="{{ c.id }}">{{ arguments|tojson }}</run>'),
    "plain_words": family("Action: {{ name }}\nAction Input: {{ arguments|tojson }}", "\n", "\n"),
    "code_fence": family(f"```tool\n{_OBJECT}\n```", "\n", "\n"),
    "bare_list": family(_OBJECT, "\n[", ", ", "]"),
    "keywords": family(
        f"{{{{ name }}}}({_EACH}{{{{ k }}}}={{{{ v|tojson }}}}{{{{ ', ' if not loop.last }}}}"
        "{% endfor %})",
        *("<py>", "; ", "</py>"),
    ),
    "tags": family(
        f"<use>\n<fn={{{{ name }}}}>\n{_EACH}<in={{{{ k }}}}>\n{_BARE}\n</in>\n{{% endfor %}}"
        "</fn>\n</use>",
        separator="\n",
    ),
    "key_and_value_tags": family(
        f"⟦do⟧{{{{ name }}}}{_EACH}⟦k⟧{{{{ k }}}}⟦/k⟧⟦v⟧{_BARE}⟦/v⟧{{% endfor %}}⟦/do⟧"
    ),
    "square_tags": family(
        f"[DO {{{{ name }}}}]{_EACH}[ARG {{{{ k }}}}]{_BARE}[/ARG]{{% endfor %}}[/DO]"
    ),
    "json_in_tags": family(
        f'<do n="{{{{ name }}}}">{_EACH}<a k="{{{{ k }}}}">{{{{ v|tojson }}}}</a>'
        "{% endfor %}</do>"
    ),
    "flagged_tags": family(
        f'<do n="{{{{ name }}}}">{_EACH}<a k="{{{{ k }}}}" raw="{{{{ (v is string)|tojson }}}}">'
        f"{_BARE}</a>{{% endfor %}}</do>"
    ),
    "keys_as_tags": family(
        f"<do><tool>{{{{ name }}}}</tool>{{% if arguments %}}<with>{_EACH}<{{{{ k }}}}>{_BARE}"
        "</{{ k }}>{% endfor %}</with>{% endif %}</do>"
    ),
    "name_as_tag": family(
        f"<{{{{ name }}}}>\n{_EACH}<{{{{ k }}}}>{_BARE}</{{{{ k }}}}>\n{{% endfor %}}"
        "</{{ name }}>",
        *("<acts>\n", "\n", "\n</acts>"),
    ),
    "escaped_tags": family(
        f'<do n="{{{{ name }}}}">{_EACH}<a k="{{{{ k }}}}">'
        "{{ (v if v is string else v|tojson)|e }}</a>{% endfor %}</do>"
    ),
    "python_in_tags": family(
        f'<do n="{{{{ name }}}}">{_EACH}<a k="{{{{ k }}}}">{{{{ v }}}}</a>{{% endfor %}}</do>'
    ),
    "emoji": family(f"⚙{_OBJECT}✔"),
    "nested_tags": family('<do n="{{ name }}">{{ x(arguments) }}</do>'),
    "delimited": family("<|do>run:{{ name }}{{ q(arguments) }}<do|>"),
    "framed_text": family(f"<|do|>{_OBJECT}<|od|>", text="<|say|>{{ m.content }}<|yas|>"),
}
# The calls are there, but in a notation that nothing reads.
UNREADABLE = family("<tool_call>{{ name }} {{ arguments.values()|join(' ') }}</tool_call>")
