"""Small templates with the habits of real ones, and a tokenizer of bytes for each."""

import functools
import re

import tokenizers

from infer.chat.encoder import ChatEncoder
from infer.text.tokenizer import Tokenizer

_LAST_QUESTION = """{% set ns = namespace(last=0) %}
{% for m in messages %}{% set ns.last = loop.index if m.role == 'user' else ns.last %}{% endfor %}
"""
_TOOLS = "{% if tools %}<|s|>tools\n{{ tools | tojson }} HINT<|eot|>{% endif %}"
_THINKING = """{% if loop.index > ns.last and m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}"""
_JSON_CALLS = """{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}"""
_XML_CALLS = """{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}<tool_call>
<function={{ c.function.name }}>
{% for key, x in c.function.arguments | items %}<parameter={{ key }}>
{{ x | tojson if x is mapping or (x is sequence and x is not string) else x }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}"""
_ALTERNATE = """{% if (m.role == 'user') != (loop.index0 is even)
    or m.role not in ('user', 'assistant') %}
{{ raise_exception('roles must alternate') }}{% endif %}"""


def _turns(body, ending="", start=""):
    loop = "{% for m in messages %}<|s|>{{ m.role }}\n" + body + "<|eot|>{% endfor %}"
    return start + loop + "{% if add_generation_prompt %}<|s|>assistant\n" + ending + "{% endif %}"


def _deepseek(call):
    """It shows no tools, and fails on arguments that are not a string."""
    calls = "{% for c in m.tool_calls %}<|tool▁calls▁begin|><|tool▁call▁begin|>{{ CALL }}"
    calls += "<|tool▁call▁end|><|tool▁calls▁end|>{% endfor %}"
    return _turns("{{ m.content }}" + calls.replace("CALL", call).replace("|", "\uff5c"))


TEMPLATES = {
    "hermes": _turns(
        _THINKING + "{{ m.content }}" + _JSON_CALLS,
        start=_LAST_QUESTION + _TOOLS.replace("HINT", "<tool_call>"),
    ),
    # As SmolLM3's, it prints no calls, and only a system message that comes first.
    "hermes without calls": _turns(
        "{{ m.content if m.role != 'system' or loop.first }}",
        start="{# <think></think> #}" + _TOOLS.replace("HINT", "<tool_call>"),
    ),
    # As Qwen3.5's, its prompt opens the thinking.
    "xml": _turns(
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
        + _THINKING
        + "{{ m.content }}"
        + _XML_CALLS,
        "<think>\n",
        _LAST_QUESTION + _TOOLS.replace("HINT", ""),
    ),
    "llama3": _turns(
        """{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}
{% for c in m.tool_calls %}
{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}
{%- else %}{{ m.content }}{% endfor %}""",
        start=_TOOLS.replace("HINT", "ipython"),
    ),
    # It shows the system's text only in a last message of the user, and no text beside calls.
    "mistral list": """{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in messages %}{% if m.role == 'user' %}[INST]
{{- messages[0].content if loop.last and messages[0].role == 'system' }} {{ m.content }}[/INST]
{%- elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}
{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}
{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ ', ' if not loop.last }}{% endfor %}]<|eot|>
{%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id + '.' }}
{%- elif m.role == 'assistant' %}{{ m.content }}<|eot|>{% endif %}{% endfor %}""",
    "mistral args": _turns(
        """{% if m.role == 'assistant' and not (m.content or m.tool_calls or m.reasoning) %}
{{ raise_exception('empty') }}{% endif %}
{% if m.reasoning %}[THINK]{{ m.reasoning }}[/THINK]{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]
{{- c.function.arguments | tojson }}
{%- endfor %}""",
        start=_TOOLS.replace("HINT", ""),
    ),
    "harmony": """{% for t in tools or [] %}
{{ t.function.description + t.function.name }}{% endfor %}
{% for m in messages %}{% if m.role == 'assistant' %}
{% set is_answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant')
    | rejectattr('tool_calls') | list %}
{% set is_last = loop.last and not add_generation_prompt %}
{% if m.thinking and (not is_answered if m.tool_calls else is_last) %}
<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>
{{- f.arguments | tojson }}<|call|>{% else %}
<|start|>assistant<|channel|>final<|message|>{{ m.content }}
{{- '<|return|>' if is_last else '<|end|>' }}{% endif %}
{% elif m.role != 'system' or loop.first %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
{%- endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}""",
    # A turn with calls stays open for their results, and its text comes after them.
    "gemma4": _LAST_QUESTION
    + """{% macro show(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ '{' }}
{%- for key, y in x | dictsort %}{{ key }}:{{ show(y) }}{{ ',' if not loop.last }}{% endfor %}}
{%- elif x is sequence %}[{% for y in x %}{{ show(y) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ x | tojson }}{% endif %}{% endmacro %}
{% for t in tools or [] %}<|tool>declaration:{{ show(t.function) }}<tool|>{% endfor %}
{% for m in messages %}{% if m.role == 'tool' %}response:{{ show(m.content) }}<tool_response|>
{%- else %}{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}
{% endif %}{% if loop.index > ns.last and m.reasoning %}<|channel>thought
{{ m.reasoning }}
<channel|>{% endif %}{% for c in m.tool_calls %}
<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>{% endfor %}
{{ m.content }}{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}{% endif %}{% endfor %}
{{ '<|turn>assistant\\n' if add_generation_prompt and messages[-1].role != 'tool' }}""",
    # Its prompt opens the thinking, which an answer without any only closes.
    "glm": _turns(
        """{% if m.role == 'assistant' %}{% if loop.index > ns.last and m.reasoning_content %}
<think>{{ m.reasoning_content }}{% endif %}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>{{ c.function.name }}
{%- for key, x in c.function.arguments | items %}<arg_key>{{ key }}</arg_key><arg_value>
{{- x if x is string else x | tojson }}</arg_value>{% endfor %}</tool_call>{% endfor %}""",
        "<think>",
        _LAST_QUESTION + _TOOLS.replace("HINT", ""),
    ),
    "deepseek": _deepseek("c.function.name + '<|tool▁sep|>' + c.function.arguments"),
    "deepseek fenced": _deepseek(
        "'function<|tool▁sep|>' + c.function.name + '\\n```json\\n' + c.function.arguments"
    ),
    # As Gemma's, it has only two roles.
    "generic": _turns(_ALTERNATE + "{{ m.content }}"),
    # As R1-Distill's, it drops all thinking, though its prompt opens some.
    "generic with thinking": _turns("{{ m.content.split('</think>')[-1] }}", "<think>\n"),
}
_SPECIAL = r"<[|｜][^<>\s'\"]+[|｜]>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>|<\|[\w\"]+\|?>|<\w+\|>"  # noqa: RUF001
_ENDS = "eot|im_end|end_of_turn|end_of_text|return|end▁of|<turn"


@functools.cache
def encoder_of(name):
    template = TEMPLATES[name]
    bytes_ = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(bytes_)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = sorted({"<|eot|>", *re.findall(_SPECIAL, template)})
    backend.add_special_tokens(special)
    backend.add_tokens(re.findall("</?(?:think|tool_call)>", template))
    ends = frozenset(backend.token_to_id(each) for each in special if re.search(_ENDS, each))
    names = {"bos_token": "", "eos_token": "<|eot|>"}
    return ChatEncoder(Tokenizer(backend, ends, template=template, template_tokens=names))


def chat_ids(tokenizer, *arguments):
    return ChatEncoder(tokenizer).prompt(*arguments).ids
