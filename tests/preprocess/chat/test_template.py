import json
import pickle
import re
import subprocess
import sys

import pytest
from chat_habits import HABITS, template
from hypothesis import given
from hypothesis import strategies as st
from made import trl_templates
from transformers import AutoTokenizer

from h5store.errors import RecordError, UsageError
from h5store.preprocess.chat import PLAIN_TEMPLATE, Extras, Template, normalize, read_extras

END = "<|im_end|>"
EOS = {"eos_token": "</s>"}
PLAIN = Template(PLAIN_TEMPLATE, EOS, [])
TOOL = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
PICTURE = [{"type": "image", "path": "a.png"}, {"type": "text", "text": "What?"}]


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def targets(rendered):
    return [rendered.text[start:end] for start, end in rendered.spans]


def stock(name, **options):
    source = (trl_templates() / f"{name}.jinja").read_text(encoding="utf-8")
    controls = [
        "<|im_start|>",
        END,
        "<|eot_id|>",
        "<|user|>",
        "<|assistant|>",
        "<|end|>",
        "<|return|>",
    ]
    return Template(source, {"bos_token": "<s>", **EOS}, controls, **options)


def made_of(said):
    """Return a template that writes a reply in this way."""
    return Template(template(said, end="<|end|>\n"), EOS, ["<|open|>", "<|end|>"])


def of(tokenizer):
    controls = list(tokenizer.get_added_vocab())
    return Template(tokenizer.chat_template, tokenizer.special_tokens_map, controls)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def smol(tokenizer):
    return of(tokenizer)


AWKWARD = ["\n", " ", "assistant", END, "<|im_start|>assistant\n", "<think>", "</think>", "é"]
AWKWARD += ["~7391^", "~7391^0~7391^", "~73", "{{ x }}", "</tool_response>", "<end_of_turn>"]
TEXT = st.lists(st.sampled_from(AWKWARD), max_size=5).map("".join)
PAIRS = st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3)


@given(PAIRS)
def test_content_may_hold_anything(tokenizer, smol, pairs):
    messages = [turn for question, answer in pairs for turn in (user(question), reply(answer))]
    rendered = smol.render(messages)
    assert rendered.text == tokenizer.apply_chat_template(messages, tokenize=False)
    assert targets(rendered) == [answer + END for _, answer in pairs]
    for number, (start, _) in enumerate(rendered.spans):
        before = messages[: 2 * number + 1]
        prompt = tokenizer.apply_chat_template(before, tokenize=False, add_generation_prompt=True)
        assert start == len(prompt)


@pytest.fixture(scope="module")
def gemma():
    return stock("gemma")


@given(PAIRS)
def test_a_template_may_trim_content(gemma, pairs):
    messages = [turn for question, answer in pairs for turn in (user(question), reply(answer))]
    assert targets(gemma.render(messages)) == [a.strip() + "<end_of_turn>" for _, a in pairs]


def test_a_calls_arguments_may_hold_the_end_of_turn():
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": END}}}
    messages = [user("Q"), reply("", tool_calls=[call]), {"role": "tool", "content": END}]
    assert targets(stock("qwen2_5").render(messages, Extras([TOOL]))) == [
        f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>{END}"
    ]


def test_flags_and_last_only_choose_the_targets():
    turns = [user("1"), reply("a", weight=0), user("2"), reply("b"), user("3"), reply("c")]
    messages = normalize(turns)
    assert targets(PLAIN.render(messages)) == [" b</s>", " c</s>"]
    assert targets(PLAIN.render(messages, last_only=True)) == [" c</s>"]
    assert [targets(sample) for sample in PLAIN.render_turns(messages)] == [[" b</s>"], [" c</s>"]]
    assert PLAIN.render(messages[2:4]).text == "User: 2\nAssistant: b</s>\n"


@pytest.mark.parametrize("turns", [[], [user("Q")], [user("Q"), reply("A", train=False)]])
def test_nothing_to_train_on_is_refused(turns):
    for render in (PLAIN.render, PLAIN.render_turns):
        with pytest.raises(RecordError, match="nothing to train on"):
            render(normalize(turns))


@pytest.mark.parametrize("inline", [False, True])
def test_earlier_reasoning_goes_and_per_turn_keeps_it(inline):
    qwen = stock("qwen3")
    full = [f"<think>\nR{n}\n</think>\n\nA{n}" for n in range(3)]
    messages = []
    for n in range(3):
        answer = reply(full[n]) if inline else reply(f"A{n}", reasoning_content=f"R{n}")
        messages += [user(f"Q{n}"), answer]
    whole = qwen.render(messages)
    assert targets(whole) == ["A0" + END, "A1" + END, full[2] + END]
    history = ""
    for n, sample in enumerate(qwen.render_turns(messages)):
        history += f"<|im_start|>user\nQ{n}{END}\n<|im_start|>assistant\n"
        assert sample == (
            f"{history}{full[n]}{END}\n",
            [(len(history), len(history + full[n] + END))],
        )
        history += f"A{n}{END}\n"
    assert n == 2


def test_what_a_template_ignores_is_written_as_text(smol):
    messages = [
        user("Q") | {"name": "Ada"},
        reply("Wait.", reasoning_content="R", tool_calls=[CALL]),
        {"role": "tool", "content": "T"},
        reply("A"),
    ]
    rendered = smol.render(messages, Extras([TOOL]))
    assert rendered.text.startswith(f"<|im_start|>system\n<tools>\n{json.dumps(TOOL)}\n</tools>")
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
    assert targets(rendered) == [f"<think>\nR\n</think>\n\nWait.\n{call}{END}", "A" + END]
    assert messages[1]["content"] == "Wait."


def test_system_and_tool_turns_become_user_turns_where_there_are_none(gemma):
    results = [{"role": "tool", "content": text} for text in "12"]
    messages = [{"role": "system", "content": "S"}, user("Q"), reply("A"), *results, reply("B")]
    rendered = gemma.render(messages)
    assert "user\nS\n\nQ<end_of_turn>" in rendered.text
    assert "\n1\n</tool_response>\n\n<tool_response>\n2\n" in rendered.text
    assert targets(rendered) == ["A<end_of_turn>", "B<end_of_turn>"]


@pytest.mark.parametrize(
    ("name", "messages", "complaint"),
    [
        ("gptoss", [user("Q"), reply("", tool_calls=[CALL, CALL])], "leaves out a call"),
        ("gptoss", [user("Q"), {"role": "system", "content": "S"}, reply("A")], "system's turns"),
        ("qwen3_vl", [user("Q"), reply(PICTURE)], "leaves out an image"),
        ("qwen3", [user("Q"), {"role": "narrator", "content": "N"}, reply("A")], "unknown role"),
        ("gemma", [user("Q"), user("Q"), reply("A")], "roles must alternate"),
        ("llava_next", [reply("A"), user("Q")], "--assistant-header"),
    ],
)
def test_a_conversation_that_a_template_cannot_show_is_refused(name, messages, complaint):
    with pytest.raises(RecordError, match=complaint):
        stock(name).render(messages)


def test_a_layout_that_depends_on_content_is_refused():
    cutting = Template(PLAIN_TEMPLATE.replace("message.content", "message.content[:12]"), EOS, [])
    with pytest.raises(RecordError, match="cuts or rewrites the text"):
        cutting.render([user("A long question"), reply("A long answer")])


def test_images_reach_a_parts_template_and_become_a_token_in_others():
    vlm = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    rendered = of(vlm).render([user(PICTURE), reply("A cat.")])
    as_parts = [user(PICTURE), reply([{"type": "text", "text": "A cat."}])]
    assert rendered.text == vlm.apply_chat_template(as_parts, tokenize=False)
    assert targets(rendered) == [" A cat.<end_of_utterance>"]
    assert targets(stock("llava_next").render([user(PICTURE[:1]), reply("A")])) == [" A</s>"]

    plain = Template(PLAIN_TEMPLATE, EOS, [])
    assert plain.render([user(PICTURE), reply("A")]).text.startswith("User: <image>\nWhat?\n")
    plain = Template(PLAIN_TEMPLATE, EOS, [], image_token="<img>")
    assert plain.render([user(PICTURE), reply("A")]).text.startswith("User: <img>\nWhat?\n")


def test_the_date_is_pinned_and_variables_reach_the_template():
    messages = [user("Q"), reply("A")]
    assert "Today Date: 26 Jul 2024" in stock("llama3_2").render(messages).text
    dated = stock("llama3_2", variables={"today": "2030-01-02"})
    assert "Today Date: 02 Jan 2030" in dated.render(messages).text
    assert targets(stock("qwen3", variables={"enable_thinking": False}).render(messages)) == [
        "A" + END
    ]


def test_tools_select_the_tool_use_template():
    listing = "{% for tool in tools %}Use {{ tool.function.name }}. {% endfor %}"
    named = Template({"default": PLAIN_TEMPLATE, "tool_use": listing + PLAIN_TEMPLATE}, EOS, [])
    messages = [user("Q"), reply("A")]
    assert named.render(messages).text.startswith("User: Q")
    assert named.render(messages, Extras([TOOL])).text.startswith("Use add. User: Q")


def test_a_template_that_ignores_the_generation_prompt_still_has_a_header():
    source = PLAIN_TEMPLATE.partition("{% if add_generation_prompt")[0]
    assert targets(Template(source, EOS, []).render([user("Q"), reply("A")])) == ["A</s>"]


def test_overrides_name_the_header_and_the_end():
    messages = [user("Q"), reply("A"), user("R"), reply("B")]
    spaced = Template(PLAIN_TEMPLATE, EOS, [], assistant_header="Assistant: ", end_of_turn="\n")
    assert targets(spaced.render(messages)) == ["A</s>\n", "B</s>\n"]
    glm = stock("glm4_7", end_of_turn="<|user|>").render(messages)
    assert targets(glm) == ["</think>A<|user|>", "</think>B<|user|>"]


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        ("{% for", {}, "cannot compile"),
        ("Hello", {}, "does not print every turn"),
        ({"rag": PLAIN_TEMPLATE}, {}, "no default"),
        (PLAIN_TEMPLATE.replace("eos_token", "''"), {}, "--assistant-header and --end-of-turn"),
        (PLAIN_TEMPLATE, {"assistant_header": "Bot:"}, "no assistant header"),
        (PLAIN_TEMPLATE, {"end_of_turn": "<stop>"}, "no end-of-turn"),
        ("{{ messages.pop() }}" + PLAIN_TEMPLATE, {}, "unsafe"),
        ("{{ messages.__class__.__name__ }}" + PLAIN_TEMPLATE, {}, "unsafe"),
        ("{{ namespace(_x=1) }}" + PLAIN_TEMPLATE, {}, "cannot set"),
    ],
)
def test_a_template_that_cannot_work_is_refused_at_once(source, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        Template(source, EOS, [], **options)


def test_a_worker_needs_neither_transformers_nor_torch(smol):
    code = (
        "import pickle, sys; template, messages = pickle.load(sys.stdin.buffer);"
        "print(template.render(messages).spans, {'torch', 'transformers'} & set(sys.modules))"
    )
    messages = [user("Q"), reply("A")]
    job = pickle.dumps((smol, messages))
    done = subprocess.run([sys.executable, "-c", code], input=job, capture_output=True, check=True)
    assert done.stdout.decode().strip() == f"{smol.render(messages).spans} set()"


def test_public_files_lose_nothing_with_a_template_that_knows_no_tools(shared, smol):
    folder = shared / "public-data"
    records = json.loads((folder / "glaive_toolcall_en_demo.json").read_bytes())
    records += map(json.loads, (folder / "reason_tool_use_demo.jsonl").read_bytes().splitlines())
    for pair in json.loads((folder / "dpo_en_demo.json").read_bytes()):
        records.append({"conversations": [*pair["conversations"], pair["chosen"]]})
    for record in records:
        turns = record.get("messages") or record["conversations"]
        rendered = smol.render(normalize(turns), read_extras(record.get("tools"), None, None, None))
        spans = iter(targets(rendered))
        for turn in turns:
            role = turn.get("role") or turn["from"]
            where = next(spans) if role in ("assistant", "gpt", "function_call") else rendered.text
            for part in turn.get("content") or [{"type": role, "value": turn["value"]}]:
                value = part["value"]
                if part["type"] in ("tool_call", "function_call"):
                    value = json.dumps(json.loads(value), ensure_ascii=False)
                assert value in where
        assert next(spans, None) is None
        for tool in json.loads(record.get("tools") or "[]"):
            assert json.dumps(tool, ensure_ascii=False) in rendered.text


def habit(name, **options):
    source = re.sub("[⟦⟧]", "", HABITS[name])
    return Template(source, EOS, re.findall(r"<\|\S+?\|>", source), **options)


@pytest.mark.parametrize("answer", [reply("<think>\nR\n</think>\n\nA"), reply("A", thinking="R")])
def test_the_last_reasoning_is_put_back_where_the_prompt_opens_it(answer):
    rendered = stock("deepseek_r1_distill").render(normalize([user("Q"), answer]))
    assert "<｜Assistant｜><think>\nR" in rendered.text
    assert targets(rendered) == ["R\n</think>\n\nA<｜end▁of▁sentence｜>"]


def test_reasoning_that_needs_a_variable_is_refused_until_it_is_set_or_given_up():
    messages = [user("Q"), reply("A", reasoning_content="R")]
    with pytest.raises(RecordError, match=r"--template-variables deep=true.*keys last_reasoning"):
        habit("thinks only if told").render(messages)
    thinking = habit("thinks only if told", variables={"deep": True})
    assert targets(thinking.render(messages)) == ["R</think>A<|end|>"]
    without = habit("thinks only if told", ignored={"last_reasoning"})
    assert targets(without.render(messages)) == ["</think>A<|end|>"]
    with pytest.raises(RecordError, match="--per-turn"):
        stock("qwen3").render([*messages, user("Thanks.")])


def test_text_beside_a_call_is_refused_where_it_would_be_lost():
    messages = [user("Q"), reply("Wait.", tool_calls=[CALL])]
    with pytest.raises(RecordError, match=r"text beside a tool call.*--ignore-keys call_text"):
        stock("llama3_1").render(messages)
    assert targets(stock("llama3_1", ignored={"call_text"}).render(messages)) == [
        '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'
    ]


def test_reasoning_reaches_a_template_that_wants_parts_in_its_own_order():
    thought, said = ({"type": kind, kind: kind.upper()} for kind in ("thinking", "text"))
    template = habit("reasoning as a part")
    for answer, expected in [
        (reply([said, thought, said]), "TEXT[THINK]THINKING[/THINK]TEXT<|end|>"),
        (reply("A", reasoning_content="R"), "[THINK]R[/THINK]A<|end|>"),
    ]:
        assert targets(template.render(normalize([user("Q"), answer]))) == [expected]


def test_a_record_keeps_its_own_parts_and_arguments():
    parts = [{"type": "text", "text": text} for text in ("One. ", "Two.")]
    assert "One.Two." in stock("gemma3").render(normalize([user(parts), reply("A")])).text
    call = {"name": "add", "arguments": '{"a":1}'}
    turns = normalize([user("Q"), reply("", tool_calls=[call])])
    assert '"arguments": {"a":1}' in stock("qwen3").render(turns).text
    assert '"parameters": {"a": 1}' in stock("llama3_1").render(turns).text


def test_system_text_stays_where_the_template_puts_it_and_is_never_lost():
    template, system = habit("system text goes last"), {"role": "system", "content": "S"}
    prompt = template.render_prompt([system, user("Q"), reply("A"), user("R")])
    assert prompt.text == "[ASK]Q[/ASK]A<|end|>\n[ASK]S R[/ASK]"
    assert template.render([system, user("Q"), reply("A")]).text.startswith("[ASK]S\n\nQ[/ASK]")


def test_an_environment_turn_is_shown_by_its_own_name_or_as_a_result(gemma):
    turns = normalize(
        [user("Q"), reply("f()"), {"role": "environment", "content": "E"}, reply("A")]
    )
    rendered = stock("olmo3_instruct").render(turns)
    assert "<|im_start|>environment\nE" in rendered.text
    assert targets(rendered) == ["f()" + END, "A</s>"]
    assert "<tool_response>\nE\n" in gemma.render(turns).text


def test_a_command_that_the_template_takes_out_of_a_turn_changes_no_mask():
    source = PLAIN_TEMPLATE.replace(
        "message.content", "message.content.replace('/fast', '') | trim"
    )
    messages = [{"role": "system", "content": "Be brief. /fast"}, user("Q"), reply("A")]
    assert targets(Template(source, EOS, []).render(messages)) == [" A</s>"]


def test_a_turn_that_the_template_makes_up_for_documents_is_no_target():
    found = "{% if documents and loop.first %}Assistant: {{ documents[0].text }}\n{% endif %}"
    template = Template(PLAIN_TEMPLATE.replace("{% endfor", found + "{% endfor"), EOS, [])
    rendered = template.render([user("Q"), reply("A")], Extras(documents=[{"text": "D"}]))
    assert targets(rendered) == [" A</s>"]


def test_calls_without_ids_get_them_where_the_template_needs_them():
    results = [{"role": "tool", "content": text} for text in "12"]
    messages = [user("Q"), reply("", tool_calls=[CALL, CALL]), *results, reply("A")]
    text = habit("calls by id alone").render(messages).text
    assert re.findall(r"functions.add:(\d)", text) == [*"0101"]
    with pytest.raises(RecordError, match=r"ids such as functions\.add:0"):
        habit("calls by id alone").render([user("Q"), reply("", tool_calls=[CALL | {"id": "k"}])])


def test_reasoning_reaches_a_template_that_wants_blocks():
    blocks = (
        "{% for b in m.content.blocks %}"
        "{{ '<|in|>' + b.text + '<|out|>' if b.type == 'thoughts' else b.text }}{% endfor %}"
    )
    said = "{% if m.content is string %}{{ m.content }}{% else %}" + blocks + "{% endif %}"
    turns = [user("Q"), reply("A"), user("Q"), reply("B", reasoning_content="Hm")]
    rendered = made_of(said).render(turns)
    assert targets(rendered) == ["A<|end|>", "<|in|>Hm<|out|>B<|end|>"]


@pytest.mark.parametrize("content", [None, ""])
def test_null_beside_a_call_reaches_a_template_that_tells_it_from_no_text(content):
    turns = normalize([user("Q"), reply(content, tool_calls=[CALL])])
    call = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
    shown = json.dumps(CALL["function"]) + "<|end|>"
    opens = made_of("{{ '<|text|>' + m.content if m.content is not none }}" + call)
    assert opens.render(turns).text.endswith("\n" + "<|text|>" * (content == "") + shown + "\n")
    prints = made_of("{{ m.content }}" + call)
    assert targets(prints.render(turns)) == [shown]
    needs = made_of("{% if m.content is none %}" + call + "{% else %}{{ m.content }}{% endif %}")
    assert targets(needs.render(turns)) == [shown]
    with pytest.raises(RecordError, match="--ignore-keys call_text"):
        needs.render(normalize([user("Q"), reply("Wait.", tool_calls=[CALL])]))


def test_each_round_may_use_the_same_call_id():
    call = reply("", tool_calls=[CALL | {"id": "call_0"}])
    result = {"role": "tool", "content": "Seven", "tool_call_id": "call_0"}
    turns = normalize([user("Q"), call, result, call, result, reply("A")])
    first, second, last = targets(stock("muse_glimmer").render(turns, Extras([TOOL])))
    assert first == second and "add" in first and "Seven" not in first + last


def test_a_reply_beside_a_system_turn_needs_no_header_or_end_where_the_template_has_none():
    system = {"role": "system", "content": "Be brief."}
    greeting = stock("mistral_medium_3_5").render([system, reply("Hi"), user("Q"), reply("A")])
    assert targets(greeting) == ["Hi</s>", "A</s>"]
    reminded = stock("glm4moe").render([user("Q"), reply("A"), system, user("Q"), reply("B")])
    assert [text.split()[-1] for text in targets(reminded)] == ["A", "B<|user|>"]


def test_a_greeting_may_come_first_with_no_header():
    controls = ["<\uff5cAssistant\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"]
    source = (trl_templates() / "deepseekv3_v4.jinja").read_text("utf-8")
    rendered = Template(source, {"bos_token": "<s>"}, controls).render(
        [reply("Hi"), user("Q"), reply("A")]
    )
    assert targets(rendered) == ["Hi" + controls[1], "A" + controls[1]]


@pytest.mark.parametrize("text", ["End with </think> then.", "<think>\nHm\n</think>\n\nA"])
def test_tags_in_a_reply_stay_there_if_the_template_shows_them(text):
    always = made_of("<think>{{ m.reasoning_content }}</think>{{ m.content }}")
    assert targets(always.render([user("Q"), reply(text)])) == [f"<think></think>{text}<|end|>"]


def test_calls_get_ids_where_only_their_results_need_them():
    result = "<|open|>{{ 'for ' + m.tool_call_id }}: {{ m.content }}<|end|>\n"
    strict = Template(template(end="<|end|>", result=result).replace("⟦", ""), EOS, ["<|end|>"])
    turns = [user("Q"), reply("", tool_calls=[CALL]), {"role": "tool", "content": "1"}, reply("A")]
    assert "<|open|>for call00000: 1<|end|>" in strict.render(turns).text


def test_a_template_may_insist_on_a_key_for_reasoning():
    strict = made_of("<idea>{{ m.reasoning_content + '</idea>' }}{{ m.content }}")
    turns = [user("Q"), reply("A"), user("Q"), reply("B", reasoning_content="Hm")]
    assert targets(strict.render(turns)) == ["<idea></idea>A<|end|>", "<idea>Hm</idea>B<|end|>"]


def test_a_template_that_fails_without_tools_takes_records_that_have_them():
    source = "{% for tool in tools %}{{ tool | tojson }}{% endfor %}" + PLAIN_TEMPLATE
    rendered = Template(source, EOS, []).render([user("Q"), reply("A")], Extras([TOOL]))
    assert targets(rendered) == [" A</s>"]


def test_earlier_reasoning_is_not_written_after_a_block_that_the_template_closed():
    call = reply("", reasoning_content="Hm", tool_calls=[CALL])
    result = {"role": "tool", "content": "Seven"}
    turns = normalize([user("Q"), call, result, reply("A", reasoning_content="So")])
    text = stock("deepseekv3_v5", variables={"thinking": True}).render(turns).text
    assert "</think><think>" not in text and "So\n</think>" in text


def test_a_template_may_add_a_note_to_the_last_question():
    low = stock("nemotron_3_super", variables={"low_effort": True})
    rendered = low.render([user("Q"), reply("A"), user("Q"), reply("B", reasoning_content="Hm")])
    assert "effort: low" in rendered.text
    assert targets(rendered) == ["</think>A" + END, "Hm\n</think>\nB" + END]


def test_a_reply_that_the_template_joins_to_the_next_keeps_its_closing_tag():
    call = reply("<think>Hm</think>", tool_calls=[CALL | {"id": "a"}])
    result = {"role": "tool", "content": "Seven", "tool_call_id": "a"}
    source = (trl_templates() / "gemma4_v10.jinja").read_text(encoding="utf-8")
    gemma = Template(source, EOS, ["<|turn>", "<turn|>", "<|tool_response>"])
    trained = "".join(targets(gemma.render(normalize([user("Q"), call, result, reply("A")]))))
    assert "<think>Hm</think>A<turn|>" in trained and "Seven" not in trained


def test_an_empty_result_is_no_target_where_a_call_has_an_end_of_its_own():
    source = (trl_templates() / "gptoss.jinja").read_text(encoding="utf-8")
    harmony = Template(source, EOS, ["<|start|>", "<|end|>", "<|call|>", "<|return|>"])
    turns = [user("Q"), reply("", tool_calls=[CALL]), {"role": "tool", "content": ""}, reply("A")]
    call, _ = targets(harmony.render(normalize(turns), Extras([TOOL])))
    assert call.endswith('{"a": 1}<|call|>')


def test_an_empty_result_inside_a_reply_is_no_target():
    source = (trl_templates() / "gemma4.jinja").read_text(encoding="utf-8")
    gemma = Template(source, EOS, ["<|turn>", "<turn|>", "<|tool_response>"])
    result = {"role": "tool", "content": "", "tool_call_id": "a"}
    turns = [user("Q"), reply("Done.", tool_calls=[CALL | {"id": "a"}]), result]
    call, text = targets(gemma.render(normalize(turns)))
    assert call.endswith("<tool_call|><|tool_response>") and text == "Done.<turn|>"
