"""The formats of the major model families."""

from dataclasses import replace

from tokenlane.processors.formats import harmony
from tokenlane.processors.formats.arguments import JsonArguments, KeywordArguments
from tokenlane.processors.formats.bodies import JsonBody, NamedBody
from tokenlane.processors.formats.gemma import GemmaArguments
from tokenlane.processors.formats.reasoning_format import ReasoningFormat
from tokenlane.processors.formats.tagged import TaggedArguments
from tokenlane.processors.formats.tool_format import Layout, ToolFormat


def _named_json(after_name: str) -> NamedBody:
    return NamedBody(after_name, JsonArguments())


def _json_array(marker: str, *, with_id: bool = False) -> Layout:
    return Layout(open=f"{marker}[", body=JsonBody(with_id=with_id), separator=", ", close="]")


def _python_list(start: str = "", end: str = "") -> Layout:
    body = NamedBody("", KeywordArguments())
    return Layout(open=f"{start}[", body=body, separator=", ", close=f"]{end}")


THINK = ReasoningFormat(
    name="think",
    open="<think>",
    close="</think>",
    hints=("<beginning_of_sentence>ai",),  # MiniMax-M1
)
APERTUS_THINK = ReasoningFormat(
    name="apertus_think", open="<|inner_prefix|>", close="<|inner_suffix|>"
)
APRIEL_THINK = ReasoningFormat(
    name="apriel_think",
    open="Here are my reasoning steps:",
    close="[BEGIN FINAL RESPONSE]",
    others=(("<thinking>", "</thinking>"),),
    answer_close="[END FINAL RESPONSE]",
)
MISTRAL_THINK = ReasoningFormat(name="mistral_think", open="[THINK]", close="[/THINK]")

HERMES = ToolFormat(
    name="hermes",
    layouts=(
        Layout(
            call_open="<tool_call>\n",
            body=JsonBody(),
            call_close="\n</tool_call>",
            separator="\n",
            lead="\n",
        ),
    ),
    hints=("<tool_call>",),
)

QWEN3_CODER = ToolFormat(
    name="qwen3_coder",
    layouts=(
        Layout(
            open="<tool_call>",
            call_open="\n<function=",
            body=NamedBody(
                ">",
                TaggedArguments(
                    before_key="\n<parameter=",
                    before_value=">",
                    after_value="</parameter>",
                    padding="\n",
                ),
            ),
            call_close="\n</function>",
            separator="\n</tool_call>\n<tool_call>",
            close="\n</tool_call>",
            lead="\n\n",
        ),
    ),
    hints=("<tool_call>", "<function="),
)

_LLAMA3 = Layout(body=JsonBody("parameters"), separator="; ", lead="\n")
LLAMA3_JSON = ToolFormat(
    name="llama3_json",
    layouts=(replace(_LLAMA3, bare=True), replace(_LLAMA3, open="<|python_tag|>")),
    hints=('{"name": function name, "parameters":',),
    stop_tokens=("<|eom_id|>",),
)

PYTHONIC = ToolFormat(
    name="pythonic",
    layouts=(
        replace(_python_list(), bare=True, lead="\n"),
        _python_list("<|python_start|>", "<|python_end|>"),
        _python_list("<|python_tag|>"),
    ),
    hints=("[func_name1(",),
    stop_tokens=("<|eom_id|>", "<|eom|>"),
)

MISTRAL = ToolFormat(
    name="mistral",
    layouts=(
        Layout(call_open="[TOOL_CALLS]", body=_named_json("[ARGS]")),
        Layout(call_open="[TOOL_CALLS]", body=_named_json("[CALL_ID]{id}[ARGS]")),
        _json_array("[TOOL_CALLS]", with_id=True),
        _json_array("[TOOL_CALLS] ", with_id=True),
    ),
    hints=("[AVAILABLE_TOOLS]",),
    short_ids=True,
)

_DEEPSEEK = Layout(
    open="<｜tool▁calls▁begin｜>",
    call_open="<｜tool▁call▁begin｜>",
    body=_named_json("<｜tool▁sep｜>"),
    call_close="<｜tool▁call▁end｜>",
    close="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V31 = ToolFormat(name="deepseek_v31", layouts=(_DEEPSEEK,))
DEEPSEEK_V3 = ToolFormat(
    name="deepseek_v3",
    layouts=(
        replace(
            _DEEPSEEK,
            call_open="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
            body=_named_json("\n```json\n"),
            call_close="\n```<｜tool▁call▁end｜>",
            separator="\n",
        ),
    ),
)

DEEPSEEK_DSML = ToolFormat(
    name="deepseek_dsml",
    layouts=tuple(
        Layout(
            open=f"<{tag}{block}>",
            call_open=f'\n<{tag}invoke name="',
            body=NamedBody(
                '">',
                TaggedArguments(
                    before_key=f'\n<{tag}parameter name="',
                    before_value='" string="true">',
                    before_json='" string="false">',
                    after_value=f"</{tag}parameter>",
                ),
            ),
            call_close=f"\n</{tag}invoke>",
            close=f"\n</{tag}{block}>",
            lead="\n\n",
        )
        for tag, block in (
            ("｜DSML｜", "tool_calls"),
            ("｜DSML｜", "function_calls"),
            ("｜DSML｜ ", "calls"),
        )
    ),
    hints=("<｜DSML｜",),
)

KIMI_K2 = ToolFormat(
    name="kimi_k2",
    layouts=tuple(
        Layout(
            open="<|tool_calls_section_begin|>",
            call_open=f"<|tool_call_begin|>{prefix}",
            body=_named_json(":{index}<|tool_call_argument_begin|>"),
            call_close="<|tool_call_end|>",
            close="<|tool_calls_section_end|>",
        )
        for prefix in ("functions.", "")
    ),
    history_id="functions.{name}:{index}",
)

GLM = ToolFormat(
    name="glm",
    layouts=tuple(
        Layout(
            call_open="<tool_call>",
            body=NamedBody(
                "",
                TaggedArguments(
                    before_key=f"{newline}<arg_key>",
                    before_value=f"</arg_key>{newline}<arg_value>",
                    after_value="</arg_value>",
                ),
            ),
            call_close=f"{newline}</tool_call>",
            separator=newline,
            lead=newline,
        )
        for newline in ("", "\n")  # 4.7, and 4.5
    ),
    hints=("<tool_call>", "<arg_key>"),
    stop_tokens=("<|observation|>",),
)

MINIMAX_M2 = ToolFormat(
    name="minimax_m2",
    layouts=(
        Layout(
            open="<minimax:tool_call>",
            call_open='\n<invoke name="',
            body=NamedBody(
                '">',
                TaggedArguments(
                    before_key='\n<parameter name="', before_value='">', after_value="</parameter>"
                ),
            ),
            call_close="\n</invoke>",
            close="\n</minimax:tool_call>",
            lead="\n",
        ),
    ),
    hints=("<minimax:tool_call>",),
)

PHI4_MINI = ToolFormat(
    name="phi4_mini",
    # Its template asks for the first, and writes past calls in the second.
    layouts=(
        _json_array("functools"),
        Layout(body=JsonBody(), separator=",", lead="\n", bare=True),
    ),
    hints=("functools[",),
)

GRANITE = ToolFormat(
    name="granite",
    layouts=(_json_array("<|tool_call|>"), _json_array("<tool_call>")),
    hints=("<|tool_call|>",),
)

LFM2 = ToolFormat(
    name="lfm2",
    layouts=(
        _python_list("<|tool_call_start|>", "<|tool_call_end|>"),
        replace(_json_array("<|tool_call_start|>"), close="]<|tool_call_end|>"),
    ),
    hints=("List of tools: ",),
)

INTERNLM = ToolFormat(
    name="internlm",
    layouts=(
        Layout(
            call_open="<|action_start|><|plugin|>\n",
            body=JsonBody("parameters"),
            call_close="<|action_end|>",
        ),
    ),
    hints=("<|plugin|>",),
)

# These two names each stand for a tool format and a reasoning format.

_GEMMA = Layout(body=NamedBody("", GemmaArguments()), call_close="<tool_call|>")
GEMMA4 = (
    ToolFormat(
        name="gemma4",
        layouts=(replace(_GEMMA, call_open="<|tool_call>call:", marker="<|tool_call>"),),
        slips=(
            replace(_GEMMA, call_open="<|tool_call>:"),
            replace(_GEMMA, call_open="<|tool_call>"),
        ),
        hints=("<|tool>",),
        stop_tokens=("<|tool_response>",),
    ),
    ReasoningFormat(name="gemma4", open="<|channel>", label="thought", close="<channel|>"),
)

HARMONY = (
    ToolFormat(
        name="harmony",
        layouts=(
            Layout(
                call_open=harmony.CALL_OPEN,
                body=_named_json(harmony.CALL_AFTER_NAME),
                separator="<|call|><|start|>assistant",
                parallel=False,
            ),
            Layout(
                call_open=" to=functions.",
                body=_named_json("<|channel|>commentary json<|message|>"),
                parallel=False,
            ),
        ),
        stop_tokens=("<|call|>", "<|return|>"),
    ),
    harmony.Harmony(name="harmony", open="<|channel|>analysis<|message|>", close="<|end|>"),
)
