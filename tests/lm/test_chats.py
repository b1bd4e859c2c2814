"""One conversation gives one text, wherever it comes from. A token is a byte here, so the tokens are that text."""

import json

import gin
import pytest

from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.lm.chats import Conversation, as_reply, new_call, read_conversation, read_messages
from dopamine_lm.lm.families import Use
from dopamine_lm.lm.language_model import LanguageModel
from dopamine_lm.lm.replies import with_calls, written_calls
from dopamine_lm.text.transformer import TransformerEncoder
from lm.test_decoder import chat, user

BYTES = "random:16x1"
EACH = "{% for m in messages %}[{{ m.role }}]BODY<|end|>{% endfor %}"
EACH += "{% if add_generation_prompt %}[assistant]OPEN{% endif %}"
PLAIN = EACH.replace("BODY", "{{ m.content }}").replace("OPEN", "")
BLOCK = "{% if loop.last and m.role == 'assistant' %}<think>\n\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
ADDS_A_BLOCK = EACH.replace("BODY", BLOCK + "{{ m.content }}").replace(
    "OPEN", "{% if enable_thinking is false %}<think>\n\n\n</think>\n\n{% endif %}"
)
OPENS_A_BLOCK = EACH.replace("BODY", "{{ m.content.split('</think>')[-1] }}").replace("OPEN", "<think>\n\n")
REFUSES_EMPTY = PLAIN.replace("{{ m.content }}", "{{ m.content or raise_exception('empty') }}")
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = new_call("add", {"a": 1, "b": "é"})
WRITTEN = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": "é"}}</tool_call>'


def tokenizer_with(template, **settings):
    for name, value in {"template": template, **settings}.items():
        gin.bind_parameter(f"Chat.{name}", value)
    return LanguageModel(TransformerEncoder(BYTES, use=Use.ADAPT).backbone, 2).tokenizer


def shown(tokenizer, conversation):
    return tokenizer.detokenize(tokenizer.whole(conversation).tolist(), with_special=True)


def learned(tokenizer, conversation, reply):
    return tokenizer.detokenize(tokenizer.reply_tokens(conversation, reply), with_special=True)


def test_a_template_that_ignores_tools_gets_ours_and_other_chats_stay_as_they_are():
    tokenizer = tokenizer_with(PLAIN)
    results = [{"role": "tool", "content": text} for text in ("3", "<|end|>")]
    conversation = Conversation([*user("Go"), as_reply("") | {"tool_calls": [CALL]}, *results], [ADD])
    offer, rest = shown(tokenizer, conversation).split("\n\nGo<|end|>")
    assert json.dumps(ADD["function"]) in offer
    responses = "<tool_response>3</tool_response>\n<tool_response><|end|></tool_response>"
    assert rest == f"[assistant]{WRITTEN}<|end|>[user]{responses}<|end|>[assistant]"
    assert tokenizer.whole(conversation).tolist().count(256) == 3
    assert shown(tokenizer, Conversation([*user("Go"), results[0]])) == "[user]Go<|end|>[tool]3<|end|>[assistant]"


@pytest.mark.parametrize(
    "call",
    [
        {
            "content": None,
            "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a":1,"b":"\\u00e9"}'}}],
        },
        {"tool_calls": [{"name": "add", "arguments": {"a": 1, "b": "é"}}], "refusal": None},
        {"content": [], "function_call": {"name": "add", "arguments": '{"a": 1, "b": "é"}'}, "tool_calls": []},
    ],
)
@pytest.mark.filterwarnings("error")
def test_every_form_of_a_call_gives_the_same_tokens(call):
    tokenizer = tokenizer_with(PLAIN)
    asked = {"role": "user", "content": [{"type": "text", "text": "G"}, {"type": "text", "text": "o"}]}
    messages = [asked, {"role": "assistant", **call}, {"role": "function", "name": "add", "content": "3"}]
    given = read_conversation("chat", messages, {"Functions": json.dumps([ADD["function"]])})
    clean = [*user("Go"), as_reply("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "3"}]
    assert shown(tokenizer, given) == shown(tokenizer, Conversation(clean, [ADD]))
    assert learned(tokenizer, given.with_messages(user("Go")), given.messages[1]) == f"{WRITTEN}<|end|>"


@pytest.mark.parametrize(
    ("template", "reasoning", "expected"),
    [
        (PLAIN, "", "up"),
        (PLAIN, "why", "<think>\nwhy\n</think>\n\nup"),
        (ADDS_A_BLOCK, "", "<think>\n\n\n</think>\n\nup"),
        (ADDS_A_BLOCK, "why", "<think>\n\nwhy\n</think>\n\nup"),
        (OPENS_A_BLOCK, "", "\n</think>\n\nup"),
        (OPENS_A_BLOCK, "why", "why\n</think>\n\nup"),
    ],
)
def test_a_logged_reply_is_what_follows_the_prompt_and_is_read_back_as_it_was_logged(template, reasoning, expected):
    tokenizer = tokenizer_with(template, separates_reasoning=bool(reasoning) or None)
    reply = as_reply("up") | ({"reasoning_content": reasoning} if reasoning else {})
    assert learned(tokenizer, chat("Go"), reply) == f"{expected}<|end|>"
    assert tokenizer.template.read_reply(chat("Go"), expected)[:2] == (reply, "up")


def test_a_think_block_stays_in_the_reply_under_a_template_that_knows_none():
    assert tokenizer_with(PLAIN).template.read_reply(chat("Go"), "<think>a</think>b").said == "<think>a</think>b"


def test_the_settings_are_defaults_that_a_chat_overrides_and_an_export_carries(tmp_path):
    (tmp_path / "own.jinja").write_text(ADDS_A_BLOCK)
    system = "Say \"{{ 1 + 1 }}\" %} 'now'\\n\n🙂"
    settings = {"system_prompt": system, "template_kwargs": {"enable_thinking": False}}
    tokenizer = tokenizer_with(tmp_path / "own.jinja", **settings)
    expected = f"[system]{system}<|end|>[user]Go<|end|>[assistant]<think>\n\n\n</think>\n\n"
    assert shown(tokenizer, chat("Go")) == expected
    assert learned(tokenizer, chat("Go"), as_reply("up")) == "up<|end|>"
    own = Conversation([{"role": "developer", "content": "Own"}, *user("Go")], (), {"enable_thinking": True})
    assert shown(tokenizer, own) == "[system]Own<|end|>[user]Go<|end|>[assistant]"
    with pytest.warns(RunWarning, match="reasoning is not learned"):
        assert learned(tokenizer, chat("Go"), as_reply("up") | {"reasoning": "why"}) == "up<|end|>"

    exported = tokenizer_with(tokenizer.template.exported(), system_prompt=None, template_kwargs=None)
    for conversation in (chat("Go"), own, Conversation(user("Go"), [ADD])):
        assert shown(exported, conversation) == shown(tokenizer, conversation)


def test_a_prefill_is_continued():
    tokenizer = tokenizer_with(PLAIN)
    prompt = read_conversation("prompt", [*user("Go"), as_reply("I go ")], {})
    assert shown(tokenizer, prompt) == "[user]Go<|end|>[assistant]I go "
    assert learned(tokenizer, prompt, as_reply("up")) == "up<|end|>"


def test_a_template_cannot_refuse_what_a_model_wrote():
    tokenizer = tokenizer_with(REFUSES_EMPTY)
    conversation = Conversation([*user("Go"), as_reply(""), *user("Well?")])
    assert shown(tokenizer, conversation) == "[user]Go<|end|>[assistant]<|end|>[user]Well?<|end|>[assistant]"
    with pytest.raises(UserError, match=r"refused .*empty"):
        shown(tokenizer, chat(""))


def test_what_the_template_never_reads_is_named():
    with pytest.warns(RunWarning, match="'effort', 'mood', which the template"):
        shown(tokenizer_with(PLAIN), Conversation([{**user("Go")[0], "mood": "calm"}], (), {"effort": 1}))
    with pytest.raises(UserError, match="'enable_thinking', which the template"):
        shown(tokenizer_with(PLAIN, template_kwargs={"enable_thinking": False}), chat("Go"))


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "eos_token", "a b"])
def test_a_chat_cannot_bring_a_template_of_its_own(name):
    with pytest.raises(UserError, match="cannot be an argument"):
        shown(tokenizer_with(PLAIN), Conversation(user("Go"), (), {name: "{{ 1 }}"}))


def test_a_format_of_calls_that_we_cannot_read_is_refused():
    calls = "{% for call in m.tool_calls or [] %}CALL {{ call.function.name }}{% endfor %}"
    tokenizer = tokenizer_with("{{ tools }}" + PLAIN.replace("{{ m.content }}", "{{ m.content }}" + calls))
    with pytest.raises(UserError, match="writes a call as 'CALL probe_tool'"):
        tokenizer.template.read_reply(Conversation(user("Go"), [ADD]), "Hello")


@pytest.mark.parametrize("are_tagged", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_calls_are_read_in_both_formats(are_tagged, count):
    calls = [new_call("add", {"a": [index, {"b": "}; {"}]}) for index in range(count)]
    assert with_calls(written_calls(calls, are_tagged)).message == as_reply("") | {"tool_calls": calls}


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ('Well.\n<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "é"}}\n</tool_call>', "Well."),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": \\"é\\"}"}', ""),
        ('<|python_tag|>{"type": "function", "name": "add", "parameters": {"a": 1, "b": "é"}}', ""),
    ],
)
def test_a_call_is_read_as_models_really_write_it(text, content):
    assert with_calls(text).message == as_reply(content) | {"tool_calls": [CALL]}


@pytest.mark.parametrize(
    "arguments", ['{"a": 1', "[1]", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', '{"a": ' + "[" * 5000]
)
def test_a_malformed_call_stays_text_and_has_a_fault(arguments):
    for text in (
        f'<tool_call>{{"name": "add", "arguments": {arguments}}}',
        f'{{"name": "a", "parameters": {arguments}}}',
    ):
        message, _, fault = with_calls(text)
        assert message == as_reply(text) and "cannot be read" in fault
    assert with_calls('{"name": "Ann", "age": 3}').fault is None


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "parts of text"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{"}}]}, "should be JSON"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "without a function's name"),
    ],
)
def test_a_faulty_message_is_named(message, fault):
    with pytest.raises(UserError, match=rf"chat\[0\].*{fault}"):
        read_messages("chat", [message])
