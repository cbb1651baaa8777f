"""Gives each family a small chat template, and a reply as its models write it.

Every reply thinks "Hm.", says "On it." and makes the calls in `CALLS`, where the family can.

`pytest tests/formats -m ""` also runs the tests on TRL's copies of the real templates. Those marked
with * were tested once on llama.cpp's copies, and the small templates here stand in for them.

- Qwen 2.5, 3, 3-Instruct-2507, 3-VL, 3.5, 3.6, 3.8 and Coder
- Nemotron 3 Nano, Super and 3.5 Lightning
- Llama 3, 3.1 and 3.2
- Gemma, Gemma 3, two of Gemma 4, DiffusionGemma and Idefics3
- GLM 4.5, 4.7 and 5.3, gpt-oss and LFM2
- DeepSeek V3, R1, R1-Distill, V3.1, V3.2*, V4* and V4.1
- Kimi K2* and K3*, and MiniMax M1*, M2* and M3*
- Mistral Nemo, Small 3.2*, Ministral 3*, Medium 3.5 and Large 4

The real vocabularies come from `dashscope` (Qwen, except Coder and 3.8), `llama-models` and
`mistral-common`. The other templates get a vocabulary with a token for each byte and each marker.
"""

import re
from typing import NamedTuple

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "A tool.",
            "parameters": {
                "type": "object",
                "properties": {k: v | {"description": k} for k, v in properties.items()},
            },
        },
    }
    for name, properties in (("say", PROPERTIES), ("wait", {}))
]
CALLS = [("say", {"text": "12", "count": 3, "tags": ["é", "4"]}), ("wait", {})]
JSON = '{"text": "12", "count": 3, "tags": ["é", "4"]}'
TAGS = '["é", "4"]'
THINK = "<think>\nHm.\n</think>\n\nOn it."

SKELETON = """\
{%- if tools %}<|turn|>tools {{ tools | tojson }}<|stop|>{% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}:
{%- if m.reasoning_content %}THOUGHT{% endif %}{{ m.content }}
{%- if m.tool_calls %}START{% for call in m.tool_calls %}{% set c = call.function %}CALL
{%- endfor %}END{% endif %}<|stop|>
{%- endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"""
VALUE = "{{ v if v is string else v | tojson }}"
ARGUMENTS = "{{ c.arguments | tojson }}"
CHANNELS = """\
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- set last = namespace(name=none) %}
{%- for m in messages %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}
{%- if m.tool_calls %}{% set c = m.tool_calls[0].function %}{% set last.name = c.name %}
<|start|>assistant to=functions.{{ c.name }}<|channel|>commentary json<|message|>
{{- c.arguments | tojson }}<|call|>
{%- elif m.role == "tool" %}<|start|>{{ "functions." + last.name }}<|message|>{{ m.content }}<|end|>
{%- elif m.role == "assistant" %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{{- "<|return|>" if loop.last and not add_generation_prompt else "<|end|>" }}
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"""


class Family(NamedTuple):
    format: str
    template: str
    reply: str


def template(call, start="", end="", thought=("<think>", "</think>")):
    parts = {"THOUGHT": "{{ m.reasoning_content }}".join(thought), "START": start, "END": end}
    return re.sub("THOUGHT|START|END|CALL", lambda name: parts.get(name[0], call), SKELETON)


def each_argument(body):
    return "{% for k, v in c.arguments.items() %}" + body + "{% endfor %}"


def dsml(block, gap=""):
    def tag(name, attributes, body):
        return f"<｜DSML｜{gap}{name}{attributes}>{body}</｜DSML｜{gap}{name}>\n"

    def parameter(key, is_string, value):
        return tag("parameter", f' name="{key}" string="{is_string}"', value)

    start, end = f"<｜DSML｜{block}>\n", f"</｜DSML｜{block}>"
    argument = parameter("{{ k }}", "{{ (v is string) | tojson }}", VALUE)
    arguments = parameter("text", "true", 12) + parameter("count", "false", 3)
    arguments += parameter("tags", "false", TAGS)
    calls = tag("invoke", ' name="say"', arguments) + tag("invoke", ' name="wait"', "\n")
    call = tag("invoke", ' name="{{ c.name }}"', each_argument(argument))
    return Family("deepseek_dsml", template(call, start, end), f"{THINK}\n\n{start}{calls}{end}")


def k3(name, body, attributes=""):
    return f"<|open|>{name}{attributes}<|sep|>{body}<|close|>{name}<|sep|>"


def m3(name, body, attributes=""):
    return f"]<]minimax[>[<{name}{attributes}>{body}]<]minimax[>[</{name}>"


SECTION = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
KIMI = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
LISTED = "{{ c | tojson }}{{ '' if loop.last else ', ' }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is sequence %}['
    "{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
K3_TYPE = "{{ 'string' if v is string else 'object' }}"
M3_VALUE = (
    "{% if v is sequence and v is not string %}{% for x in v %}"
    + m3("item", "{{ x }}")
    + "{% endfor %}{% else %}"
    + VALUE
    + "{% endif %}"
)

FAMILIES = {
    "hermes": Family(
        "hermes",
        template("<tool_call>{{ c | tojson }}</tool_call>"),
        f'{THINK}\n<tool_call>\n{{"name": "say", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>',
    ),
    "qwen_xml": Family(
        "qwen_xml",
        template(
            "<tool_call><function={{ c.name }}>"
            + each_argument("<parameter={{ k }}>\n" + VALUE + "\n</parameter>")
            + "</function></tool_call>"
        ),
        f"{THINK}\n\n<tool_call>\n<function=say>\n<parameter=text>\n12\n</parameter>\n"
        f"<parameter=count>\n3\n</parameter>\n<parameter=tags>\n{TAGS}\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=wait>\n</function>\n</tool_call>",
    ),
    "llama3": Family(
        "llama3",
        template(
            '{"name": "{{ c.name }}", "parameters": ' + ARGUMENTS + "};", start="<|python_tag|>"
        ),
        f'{THINK}<|python_tag|>{{"name": "say", "parameters": {JSON}}}; '
        '{"name": "wait", "parameters": {}}',
    ),
    "glm": Family(
        "glm",
        template(
            "<tool_call>{{ c.name }}"
            + each_argument("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
            + "</tool_call>"
        ),
        f"{THINK}\n<tool_call>say\n<arg_key>text</arg_key>\n<arg_value>12</arg_value>\n"
        "<arg_key>count</arg_key><arg_value>3</arg_value>\n<arg_key>tags</arg_key>\n"
        f"<arg_value>{TAGS}</arg_value>\n</tool_call>\n<tool_call>wait</tool_call>",
    ),
    "gpt_oss": Family(
        "gpt_oss",
        CHANNELS,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "On it.<|end|><|start|>assistant<|channel|>commentary to=functions.say <|constrain|>json"
        f"<|message|>{JSON}<|end|><|start|>assistant to=functions.wait<|channel|>commentary json"
        "<|message|>{}<|call|>",
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        template(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ c.name }}\n```json\n"
            "{{ c.arguments + '' }}\n```<｜tool▁call▁end｜>",
            *SECTION,
        ),
        f"{THINK}{SECTION[0]}<｜tool▁call▁begin｜>function<｜tool▁sep｜>say\n```json\n{JSON}\n```"
        f"<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>wait<｜tool▁sep｜>{{}}<｜tool▁call▁end｜>{SECTION[1]}",
    ),
    "deepseek_v3_2": dsml("function_calls"),
    "deepseek_v4": dsml("tool_calls"),
    "deepseek_v4_1": dsml(" calls", " "),
    "gemma4": Family(
        "gemma4",
        GEMMA_VALUE
        + template(
            "<|tool_call>call:{{ c.name }}{{ '{' }}"
            + each_argument("{{ k }}:{{ value(v) }}{{ '' if loop.last else ',' }}")
            + "}<tool_call|>",
            thought=("<|channel>thought\n", "<channel|>"),
        ),
        '<|channel>thought\nHm.\n<channel|>On it.<|tool_call>call:say{count:3,tags:[<|"|>é<|"|>,'
        '<|"|>4<|"|>],text:<|"|>12<|"|>}<tool_call|><|tool_call>call:wait{}<tool_call|>',
    ),
    "kimi_k2": Family(
        "kimi_k2",
        template(
            "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
            + ARGUMENTS
            + "<|tool_call_end|>",
            *KIMI,
        ),
        f"{THINK}{KIMI[0]}<|tool_call_begin|>functions.say:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.wait:1<|tool_call_argument_begin|>{}"
        f"<|tool_call_end|>{KIMI[1]}",
    ),
    "kimi_k3": Family(
        "kimi_k3",
        template(
            k3(
                "call",
                each_argument(k3("argument", VALUE, ' key="{{ k }}" type="' + K3_TYPE + '"')),
                ' tool="{{ c.name }}"',
            ),
            *k3("tools", "\0").split("\0"),
            thought=k3("think", "\0").split("\0"),
        ).replace("<|stop|>", "<|close|>message<|sep|><|end_of_msg|>"),
        k3("think", "Hm.")
        + k3("response", "On it.")
        + k3(
            "tools",
            k3(
                "call",
                k3("argument", 12, ' key="text" type="string"')
                + k3("argument", 3, ' key="count" type="number"')
                + k3("argument", TAGS, ' key="tags" type="array"'),
                ' tool="say" index="1"',
            )
            + k3("call", "", ' tool="wait" index="2"'),
        )
        + "<|close|>message<|sep|>",
    ),
    "minimax_m1": Family(
        "minimax_m1",
        template("{{ c | tojson }}\n", "<tool_calls>", "</tool_calls>"),
        f'{THINK}<tool_calls>\n{{"name": "say", "arguments": {JSON}}}\n'
        '{"name": "wait", "arguments": {}}\n</tool_calls>',
    ),
    "minimax_m2": Family(
        "minimax_m2",
        template(
            '<invoke name="{{ c.name }}">'
            + each_argument('<parameter name="{{ k }}">' + VALUE + "</parameter>")
            + "</invoke>",
            "<minimax:tool_call>",
            "</minimax:tool_call>",
        ),
        f'{THINK}\n<minimax:tool_call>\n<invoke name="say">\n'
        '<parameter name="text">12</parameter>\n'
        f'<parameter name="count">3</parameter>\n<parameter name="tags">{TAGS}</parameter>\n'
        '</invoke>\n<invoke name="wait">\n</invoke>\n</minimax:tool_call>',
    ),
    "minimax_m3": Family(
        "minimax_m3",
        template(
            m3("invoke", each_argument(m3("{{ k }}", M3_VALUE)), ' name="{{ c.name }}"'),
            *m3("tool_call", "\0").split("\0"),
            thought=("<mm:think>", "</mm:think>"),
        ),
        "<mm:think>Hm.</mm:think>On it."
        + m3(
            "tool_call",
            m3(
                "invoke",
                m3("text", 12) + m3("count", 3) + m3("tags", m3("item", "é") + m3("item", 4)),
                ' name="say"',
            )
            + m3("invoke", "", ' name="wait"'),
        ),
    ),
    "mistral": Family(
        "mistral",
        template(
            "{{ raise_exception('Bad id') if call.id | length != 9 }}[TOOL_CALLS]{{ c.name }}[ARGS]"
            + ARGUMENTS,
            thought=("[THINK]", "[/THINK]"),
        ),
        f"[THINK]Hm.[/THINK]On it.[TOOL_CALLS]say[ARGS]{JSON}"
        "[TOOL_CALLS]wait[CALL_ID]abcdefghi[ARGS]{}",
    ),
    "mistral_nemo": Family(
        "mistral",
        "{% set shown = messages | rejectattr('tool_calls') | rejectattr('role', 'eq', 'tool') %}"
        "{% for m in shown if m.role != 'system' %}"
        "{{ raise_exception('Take turns.') if m.role != loop.cycle('user', 'assistant') }}"
        "{% endfor %}"
        + template(LISTED, "[TOOL_CALLS][", "]").replace(
            "m.content", "m.content if not m.tool_calls"
        ),
        f'{THINK}[TOOL_CALLS][{{"name": "say", "arguments": {JSON}, "id": "abcdefghi"}}, '
        '{"name": "wait", "arguments": {}}]',
    ),
    "lfm2": Family(
        "lfm2",
        template(
            "{{ c.name }}(" + each_argument("{{ k }}={{ v | tojson }}, ") + "), ",
            "<|tool_call_start|>[",
            "]<|tool_call_end|>",
        ),
        f"{THINK}<|tool_call_start|>[say(text='12', count=3, tags={TAGS}), wait()]"
        "<|tool_call_end|>",
    ),
}

# This names the family whose reply each template in the shared folder must read.
SHARED = {
    "deepseekv3": "deepseek_v3",
    "diffusion_gemma": "gemma4",
    "gemma3": "hermes",
    "glm4moe": "glm",
    "gptoss": "gpt_oss",
    "idefics3": "hermes",
    "lfm2": "lfm2",
    "llama3": "hermes",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
    "nemotron_3_nano": "qwen_xml",
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_5_think": "qwen_xml",
    "qwen3_6": "qwen_xml",
    "qwen3_instruct_2507": "hermes",
    "qwen3_training": "hermes",
    "qwen3_vl": "hermes",
}
