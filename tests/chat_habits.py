"""Small chat templates, each with one habit of published ones. ⟦Brackets⟧ enclose the targets."""

_OTHER = "<|open|>{{ m.role }}\n{{ m.content }}<|end|>\n"
_CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
_HEADER = "<|open|>assistant\n"
_SAID = "{% set said = m.content.split('</think>')[-1].lstrip() %}"
_IS_CURRENT = "'user' not in messages[loop.index:] | map(attribute='role')"
_PREVIOUS = "(messages[loop.index0 - 1].role if not loop.first else '')"


def template(reply="⟦{{ m.content }}" + _CALLS, header=_HEADER, end="<|end|>⟧\n", **pieces):
    other = pieces.get("other", _OTHER)
    prompt = pieces.get("prompt", header)
    return (
        "{% if tools %}<|open|>tools {{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}"
        f"{{% if m.role == 'assistant' %}}{header}{reply}{end}"
        f"{{% elif m.role == 'tool' %}}{pieces.get('result', other)}"
        f"{{% else %}}{other}{{% endif %}}"
        f"{{% endfor %}}{pieces.get('always', '')}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


HABITS = {
    "plain": template(),
    "knows no tools": template("⟦{{ m.content }}").partition("{% endif %}")[2],
    "cuts all reasoning": template(
        "⟦{{ m.content.split('</think>')[-1] }}" + _CALLS, prompt=_HEADER + "<think>\n"
    ),
    "thinks only if told": template(
        _SAID + "{% if deep is defined and deep and " + _IS_CURRENT + " %}"
        "<think>⟦{{ m.reasoning_content }}{% else %}⟦{% endif %}</think>{{ said }}" + _CALLS,
        prompt=_HEADER + "<think>{{ '' if deep else '</think>' }}",
    ),
    "thinks in one mode": template(
        "⟦{{ '<idea>' + m.thinking + '</idea>' if m.thinking and mode == 'slow' }}{{ m.content }}"
        + _CALLS
    ),
    "thinks only before a call": template(
        "⟦<think>{{ m.reasoning_content if m.tool_calls }}</think>" + _SAID + "{{ said }}" + _CALLS
    ),
    "reasoning as a part": template(
        "⟦{% for p in ([{'text': m.content}] if m.content is string else m.content) %}"
        "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}"
        "{% endfor %}" + _CALLS
    ),
    "a break only after text": template(
        _SAID + "{% set idea = m.reasoning_content or m.content.rpartition('</think>')[0] %}⟦"
        "{% if idea %}<think>{{ idea.replace('<think>', '').strip() }}</think>{% endif %}"
        "{{ said }}{{ '\n' if said and m.tool_calls }}" + _CALLS
    ),
    "system text goes last": template(
        "⟦{{ m.content }}" + _CALLS,
        header="",
        other="{% if m.role == 'user' %}[ASK]{% if loop.last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }}[/ASK]{% endif %}",
        result="[GOT]{{ m.content }}, answering {{ m.tool_call_id }}[/GOT]",
    ),
    "always appends a header": template(
        "{{ '<|text|>' if not m.tool_calls }}⟦{{ m.content }}" + _CALLS,
        header="<|open|><|bot|>",
        end="<|end|>⟧",
        other="<|open|><|them|>{{ m.content }}<|end|>",
        always="<|open|><|bot|>",
        prompt="<|text|>",
    ),
    "closes text and calls apart": template(
        "⟦{{ '<|text|>' + m.content + '<|/text|>' if m.content or not m.tool_calls }}" + _CALLS,
        header="<|open|><|bot|>",
        end="<|end|>⟧",
        other="<|open|><|them|>{{ m.content }}<|end|>",
        always="<|open|><|bot|>",
        prompt="",
    ),
    "calls by id alone": template(
        "⟦{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<call>{{ c.id }}{{ c.function.arguments | tojson }}</call>{% endfor %}",
        result="<|open|>Back from {{ m.tool_call_id }}: {{ m.content }}<|end|>",
    ),
    "results inside the reply": template(
        "⟦{{ m.content }}" + _CALLS + "{{ '<|wait|>' if m.tool_calls }}",
        header="{{ '<|bot|>' if " + _PREVIOUS + " != 'tool' }}",
        end="{{ '<|end|>' if not m.tool_calls }}⟧",
        result="({{ m.content }})",
        prompt="<|bot|>",
    ),
    "a call or text": template("⟦{{ m.content if not m.tool_calls }}" + _CALLS),
    "tools only with a system turn": template(
        other="<|open|>{{ m.role }}\n{{ m.content }}"
        "{{ tools | tojson if m.role == 'system' and tools }}<|end|>"
    ).partition("{% endif %}")[2],
}
