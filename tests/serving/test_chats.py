"""OpenAI's Chat Completions API. The slow tests use the real packages, on a server in a process of its own."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from gymnasium.spaces import Text
from helpers import CHECKOUT, bindings, flags, python, train
from lm.test_chats import ADD, CALL, WRITTEN
from lm.test_decoder import user
from served import Served
from writing.scripted import SMALL, scripted, turns_in

import dopamine_lm as dlm
from dopamine_lm.serving import chat_answers
from dopamine_lm.serving.chat_requests import chat_turn
from dopamine_lm.serving.listener import Refusal
from dopamine_lm.serving.protocol import Call
from serving.test_server import TOKEN, raw, serving

HELLO = {"model": "any", "messages": user("Hello")}


@pytest.fixture
def served():
    dlm.load_gin_configs("dialogue/online.gin", bindings(SMALL | {"Decoding.max_new_tokens": 12}))
    server = Served(Text(999), Text(999), min_replay_history=99)
    server("start_episode")
    return server


def call(episode="a", is_first_try=False, **body):
    encoded = json.dumps(HELLO | body).encode()
    return Call(chat_turn(episode, encoded, is_first_try), hash(encoded))


def ask(served, *arguments, **body):
    request = call(*arguments, **body)
    served.episodes.answer([request])
    if isinstance(request.answer, Refusal):
        raise request.answer
    return request.answer


def learned(served):
    return turns_in(served.agent.replay, served.agent.task.model.tokenizer)


def test_each_request_is_a_turn_with_its_own_reward_and_has_one_effect(served, monkeypatch):
    prompts = scripted(monkeypatch, lambda prompt: "Hi")
    first = ask(served)
    assert ask(served) == first
    for number in (0, 0, 1):
        served("log_returns", number=number, reward=1.0)
    ask(served, None, messages=user("Outside"))
    ask(served, messages=user("Other"))
    ask(served, "a", True, messages=user("Other"))
    served("log_returns", number=2, reward=4.0)
    served("end_episode", reward=1.0)
    assert len(prompts) == 4 and not served.playing.lanes
    texts = [f"[user]{text}<|end|>[assistant]" for text in ("Hello", "Other", "Other")]
    assert learned(served) == [(text, "Hi<|end|>", reward) for text, reward in zip(texts, [2, 0, 5], strict=True)]


def test_a_call_is_sent_in_openais_form_and_read_back_as_it_was_written(served, monkeypatch):
    prompts = scripted(monkeypatch, lambda prompt: WRITTEN * 2)
    served.agent.task.decoding.max_new_tokens = 200
    (choice,) = ask(served, tools=[ADD])["choices"]
    first, _ = choice["message"]["tool_calls"]
    assert choice["finish_reason"] == "tool_calls" and choice["message"]["content"] is None
    assert json.loads(first["function"]["arguments"]) == CALL["function"]["arguments"]
    result = {"role": "tool", "tool_call_id": first["id"], "content": "3"}
    answer = ask(served, tools=[ADD], messages=[*user("Hello"), choice["message"], result], parallel_tool_calls=False)
    assert prompts[1].startswith(prompts[0] + WRITTEN * 2) and len(answer["choices"][0]["message"]["tool_calls"]) == 1

    assert "tool_calls" not in ask(served, tools=[ADD], tool_choice="none")["choices"][0]["message"]
    for required, fits in (("a", True), ("c", False)):
        strict = {"name": "add", "strict": True, "parameters": {"required": [required]}}
        assert ("tool_calls" in ask(served, tools=[{"function": strict}])["choices"][0]["message"]) == fits


def test_each_row_of_a_batch_is_sampled_as_its_client_asks(served):
    def texts(*bodies):
        calls = [call(None, **body) for body in bodies]
        served.episodes.answer(calls)
        return [each.answer["choices"][0]["message"]["content"] for each in calls], calls

    (greedy, again, seeded, same, other), _ = texts(*[{"temperature": 0}] * 2, *[{"seed": 1}] * 2, {"seed": 2})
    assert greedy == again != seeded == same != other
    stop = next(each for each in seeded[1:] if each.isalnum() and each.isascii() and each != seeded[0])
    (stopped, _), (_, short) = texts({"seed": 1, "stop": stop}, {"seed": 1, "max_tokens": 2})
    assert stopped == seeded.partition(stop)[0].strip()
    assert (short.answer["usage"]["completion_tokens"], short.answer["choices"][0]["finish_reason"]) == (2, "length")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *{"n": 2, "top_p": 0.9, "logprobs": True, "tool_choice": "required", "max_tokens": 0, "audio": {}}.items(),
        ("response_format", {"type": "json_object"}),
        ("tools", [{"function": {"name": "a", "strict": True, "parameters": {"type": 3}}}]),
    ],
)
def test_a_parameter_that_we_cannot_honour_is_refused_by_name(name, value):
    assert call(n=1, top_p=1.0, user="a", logprobs=None).request.conversation.messages == user("Hello")
    with pytest.raises(Refusal) as caught:
        call(**{name: value})
    body, status = chat_answers.error(caught.value)
    assert (status, body["error"]["param"], body["error"]["type"]) == (400, name, "invalid_request_error")


def test_a_refusal_leaves_the_episode_as_it_was(served, monkeypatch):
    scripted(monkeypatch, lambda prompt: "Hi")
    with pytest.raises(Refusal, match="has taken none"):
        served("log_returns", number=0, reward=1.0)
    ask(served)
    served("log_returns", number=0, reward=1.0)
    for messages in (user("a" * 40_000), user("a" * 30_000) * 10):
        with pytest.raises(Refusal, match="max_text_length"):
            ask(served, messages=messages)
    with pytest.raises(Refusal, match="has had 1 rewards"):
        served("log_returns", number=0, reward=2.0)
    with pytest.raises(Refusal, match="has had the other"):
        served("get_action", step=1, observation="Hello")
    with pytest.raises(Refusal, match="is unknown"):
        ask(served, "b")
    served("end_episode", truncated=True)
    assert [reward for _, _, reward in learned(served)] == [1]


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    """A run of generation/lora.gin that has learned by heart to call one tool, and then to say its result."""
    folder = tmp_path_factory.mktemp("caller")
    calling = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": {"a": 1}}]}
    messages = [*user("Go"), calling, {"role": "tool", "content": "3"}, {"role": "assistant", "content": "Three."}]
    (folder / "logs.jsonl").write_text(json.dumps({"messages": messages, "tools": [ADD]}))
    # The tools are left out of the text, so that any client's description of them will do.
    calls = "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    probe = "{% if tools and tools[0].function.name == 'probe_tool' %}probe_tool{% endif %}"
    settings = SMALL | {
        "TransformerEncoder.model_name": "random:64x2",
        "Chat.template": probe + SMALL["Chat.template"].replace("{{ m.content }}", "{{ m.content }}" + calls),
        "Runner.dataset": str(folder / "logs.jsonl"),
        "Runner.training_steps": 600,
        "DQNAgent.jit_compile": True,
        "Lora.rank": 32,
        "Adam.learning_rate": 3e-3,
    }
    train(folder / "run", settings, ["generation/lora.gin"])
    return folder / "run"


@pytest.mark.full
def test_the_openai_package_and_an_agent_library_talk_to_a_stored_run(caller):
    import openai
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    with serving(caller, "--no_train", DOPAMINE_LM_TOKEN=TOKEN) as (_, url):
        llm = openai.OpenAI(base_url=f"{url}/v1", api_key=TOKEN)
        assert [model.id for model in llm.models.list()] == ["random:64x2"]
        asked = {"model": "any", "messages": user("Go"), "tools": [ADD], "temperature": 0}
        whole = llm.chat.completions.create(**asked)
        chunks = list(llm.chat.completions.create(**asked, stream=True, stream_options={"include_usage": True}))
        for message in (whole.choices[0].message, chunks[0].choices[0].delta):
            assert message.tool_calls[0].function.arguments == '{"a": 1}'
        assert chunks[-1].usage == whole.usage and chunks[-2].choices[0].finish_reason == "tool_calls"
        with pytest.raises(openai.BadRequestError) as caught:
            llm.chat.completions.create(**asked, n=2)
        assert caught.value.param == "n"
        with pytest.raises(openai.AuthenticationError):
            llm.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.PermissionDeniedError):
            llm.chat.completions.create(**asked, extra_headers={"Origin": "https://example.com"})

        added = []

        def add(a: int) -> int:
            added.append(a)
            return 3

        model = OpenAIChatModel("any", provider=OpenAIProvider(base_url=f"{url}/v1", api_key=TOKEN))
        agent = pydantic_ai.Agent(model, tools=[add], model_settings={"temperature": 0})
        assert agent.run_sync("Go").output == "Three."
        assert agent.run_stream_sync("Go").get_output() == "Three." and added == [1, 1]


@pytest.mark.full
def test_an_unchanged_agent_trains_a_server_that_has_no_spaces(caller, tmp_path):
    import openai

    settings = {"TransformerEncoder.model_name": "random:64x2", "Lora.rank": 32, "Runner.init_from": str(caller)}
    settings |= {"DQNAgent.min_replay_history": 4, "DQNAgent.update_period": 4, "Server.max_body_bytes": 5000}
    with serving(tmp_path, "--gin_files=dialogue/online.gin", *flags(settings)) as (process, url):
        client = dlm.PolicyClient(url)

        def play(_):
            episode = client.start_episode()
            llm = openai.OpenAI(base_url=f"{url}/episodes/{episode}/v1", api_key="none")
            for reward in (1.0, 2.0):
                llm.chat.completions.create(model="any", messages=user("Go"), tools=[ADD], max_tokens=60)
                client.log_returns(episode, reward)
            client.end_episode(episode)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(play, range(8)))
        assert raw(url, "/")[1]["steps"] == 16
        status, body = raw(url, "/v1/chat/completions", json.dumps({"messages": user("a" * 5000)}))
        assert status == 413 and "max_body_bytes" in body["error"]["message"]
        example = python(CHECKOUT / "examples/calculator_agent.py", url, 2)
        assert example.stdout == "0 of 2 answers were right.\n", example.stderr
        process.send_signal(signal.SIGTERM)
        process.wait(120)
    samples = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert sorted(each["reward"] for each in samples[:16]) == [1] * 8 + [2] * 8
    assert isinstance(dlm.load_policy(tmp_path).act({"messages": user("Go"), "tools": [ADD]}), str)
