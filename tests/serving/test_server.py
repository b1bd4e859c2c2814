"""`dopamine-lm serve` as a process, on loopback, with real clients."""

import concurrent.futures
import contextlib
import decimal
import http.client
import http.server
import json
import re
import select
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import CARTPOLE, CHECKOUT, files_in, flags, process_environment, python, rows, train
from run_contents import run_contents
from toy_envs import Fork

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.runs.folder import RunFolder
from dopamine_lm.serving import connections
from dopamine_lm.serving.front import HttpFront
from dopamine_lm.serving.listener import listening
from dopamine_lm.serving.settings import Server

SETTINGS = {
    "Server.observation_space": {"type": "Box", "shape": (3,)},
    "Server.action_space": {"type": "Discrete", "n": 2},
    "Server.max_body_bytes": 1000,
    "Runner.training_steps": 1000,
    "DQNAgent.update_horizon": 2,
    "DQNAgent.min_replay_history": 64,
    "DQNAgent.epsilon_decay_period": 200,
    "MLP.hidden_sizes": (16,),
}
TOKEN = "a-token-for-these-tests"
HEAD = b"POST /start_episode HTTP/1.1\r\nHost: [::1]\r\nContent-Type: application/json\r\nContent-Length: 900\r\n\r\n"
STALLS = [b"", HEAD[:30], HEAD + b'{"episode": ']


@contextlib.contextmanager
def serving(folder, *arguments, **variables):
    command = [sys.executable, "-m", "dopamine_lm", "serve", f"--base_dir={folder}", "--port=0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=process_environment(**variables)) as process:
        try:
            said = ""
            while not (found := re.search(r"Listening on (\S+),", said)):
                line = process.stderr.readline()
                said += line
                assert line, said
            yield process, found[1]
        finally:
            process.kill()


def new_run(changes=None):
    return ["--gin_files=classic/dqn.gin", *flags(SETTINGS | (changes or {}))]


def raw(url, route, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)) as connection:
        headers = {"Content-Type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        connection.request("GET" if body is None else "POST", route, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


def play(client, seed, training_enabled=True):
    env = Fork()
    episode = client.start_episode(training_enabled=training_enabled)
    observation = env.reset(seed=seed)[0]
    ended = False
    actions = []
    while not ended:
        actions.append(client.get_action(episode, observation))
        observation, reward, ended, _, _ = env.step(actions[-1])
        client.log_returns(episode, reward)
    client.end_episode(episode, observation)
    return actions[0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("served"), *new_run()) as (_, url):
        yield url


def test_it_learns_from_clients_that_play_at_once(server):
    client = dlm.PolicyClient(server)
    before = raw(server, "/")[1]["steps"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: play(client, seed), range(400)))
    assert [play(client, seed, training_enabled=False) for seed in (0, 1)] == [0, 1]
    assert raw(server, "/")[1]["steps"] == before + 800


def test_the_client_takes_any_numeric_dtype_and_names_a_refusal(server):
    import ml_dtypes

    client = dlm.PolicyClient(server)
    episode = client.start_episode(training_enabled=False)
    for dtype in (np.float16, ml_dtypes.bfloat16, np.longdouble, np.uint64, np.bool_):
        client.log_action(episode, np.ones(3, dtype), np.int8(1))
        client.log_returns(episode, np.ones(1, dtype))
    assert client.get_action(episode, [decimal.Decimal(1), np.float32(0), 0]) in (0, 1)
    for observation, message in (([0, np.nan, 0], "NaN"), (np.zeros(10**6), "max_body_bytes")):
        with pytest.raises(ValueError, match=message):
            client.get_action(episode, observation)
    client.end_episode(episode)


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ('{"episode": "x"}', {"Origin": "https://example.com"}, 403),
        ('{"episode": "x"}', {"Host": "example.com:9900"}, 403),
        ('{"episode": "x"}', {"Content_Type": "text/plain"}, 415),
        ('{"episode": ', {}, 400),
        ("[" * 900, {}, 400),
        ('{"episode": "\\ud800"}', {}, 400),
        ("{}", {"Content_Length": str(10**12)}, 413),
        (iter([b" " * 2000]), {}, 413),
    ],
)
def test_a_web_page_and_a_bad_body_are_refused(server, body, headers, status):
    before = raw(server, "/")[1]
    assert raw(server, "/start_episode", body, **headers)[0] == status and raw(server, "/")[1] == before


@contextlib.contextmanager
def bare_front():
    """Yields the HTTP side alone, whose requests the test answers, and a function that opens a connection to it."""
    with listening("127.0.0.1", 0, None) as listener, contextlib.ExitStack() as resources:
        front = HttpFront(listener, Server(), dict)
        resources.enter_context(front.running())

        def connect(sent):
            connection = resources.enter_context(socket.create_connection(listener.socket.getsockname(), 30))
            connection.sendall(sent)
            return connection

        yield front, listener.url, connect


def is_closed_by_the_server(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def test_a_client_that_stalls_or_trickles_times_out_and_one_that_waits_for_the_learner_does_not(monkeypatch):
    monkeypatch.setattr(connections, "_SECONDS_OF_SILENCE", 0.5)
    with bare_front() as (front, _, connect):
        waiting = connect(HEAD + b'{"episode": "x"}'.ljust(900))
        stalled = list(map(connect, STALLS))
        trickling = connect(HEAD)
        with pytest.raises(ConnectionError):
            for _ in range(800):
                trickling.sendall(b" ")
                time.sleep(0.05)
        assert all(map(is_closed_by_the_server, stalled))
        (call,) = front.receive()
        call.answer = {}
        front.send([call])
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_stalled_connections_make_room_for_a_new_one(monkeypatch):
    monkeypatch.setattr(connections, "_SECONDS_OF_SILENCE", 1000)
    with bare_front() as (front, url, connect):
        front.receive()
        stalled = [connect(STALLS[number % 3]) for number in range(520)]
        dlm.PolicyClient(url, timeout=20)._exchange("GET", "", b"")  # which raises if it gets only 503
        assert is_closed_by_the_server(stalled[0])


def test_the_client_sends_the_same_request_again_until_it_is_answered():
    received = []

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.path, self.headers["Authorization"], body))
            if len(received) > 1:  # the first gets no answer
                self.send_response(503 if len(received) == 2 else 200)
                self.end_headers()
                self.wfile.write(b"{}")

    with http.server.HTTPServer(("127.0.0.1", 0), Flaky) as flaky, concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(flaky.serve_forever, 0.01)
        url = f"http://127.0.0.1:{flaky.server_port}/a b/"
        try:
            dlm.PolicyClient(url, TOKEN, timeout=20).start_episode("x")
        finally:
            flaky.shutdown()
        with pytest.raises(ConnectionError, match=r"has not answered for 0\.1 s"):
            dlm.PolicyClient(url, timeout=0.1).start_episode()
    assert received == [("/a%20b/start_episode", f"Bearer {TOKEN}", b'{"episode":"x","training_enabled":true}')] * 3


def test_the_status_waits_until_the_run_is_restored():
    with bare_front() as (front, url, connect):
        asking = connect(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert raw(url, "/elsewhere")[0] == 404 and not select.select([asking], [], [], 0)[0]
        front.receive()
        assert asking.recv(12) == b"HTTP/1.1 200"


def test_the_client_keeps_the_last_info_and_the_sum_before_a_refused_reward(monkeypatch):
    client = dlm.PolicyClient("http://127.0.0.1:9900")
    sent = []
    monkeypatch.setattr(client, "_post", lambda route, body: sent.append(body) or {"action": 0})
    episode = client.start_episode()
    with pytest.raises(ValueError, match="started before"):
        client.start_episode(episode)
    client.get_action(episode, [0])
    client.log_returns(episode, 1, {"lost": 1})
    client.log_returns(episode, 1, {"won": 1})
    client.get_action(episode, [0])
    client.log_returns(episode, 9e14)
    client.log_returns(episode, 0, {})
    for reward, info, message in ((9e14, {"won": 0}, r"sum .* is 1.8e\+15"), (1, True, "info must be a dict")):
        with pytest.raises(ValueError, match=message):
            client.log_returns(episode, reward, info)
    client.end_episode(episode)
    assert (sent[-2]["reward"], sent[-1]["reward"], sent[-1]["info"]) == (2, 9e14, {"won": 1})


@pytest.mark.parametrize(
    ("token", "message"),
    [("remote", "inference_mode"), ("local", "inference_mode"), (10.0, "must be a string"), ("a\nb", "ASCII")],
)
def test_the_client_refuses_what_is_no_token(token, message):
    with pytest.raises(ValueError, match=message):
        dlm.PolicyClient("http://127.0.0.1:9900", token)


@pytest.mark.full
def test_an_iteration_may_have_fewer_steps_than_the_config_has_lanes(tmp_path):
    changes = {"Runner.training_steps": 6, "Runner.num_iterations": 2, "Runner.num_workers": 17}
    with serving(tmp_path, *new_run(changes)) as (process, url):
        for seed in range(6):
            play(dlm.PolicyClient(url), seed)
        assert process.wait() == 0
    assert [row["steps"] for row in rows(tmp_path)] == [6, 12]


@pytest.mark.full
def test_the_manuals_server_answers_its_curl_and_python_clients(tmp_path):
    page = (CHECKOUT / "docs/reference/serving.md").read_text(encoding="utf-8")
    spaces, curl, client = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("ini", "bash", "py"))
    (tmp_path / "spaces.gin").write_text(spaces)
    with serving(tmp_path / "run", f"--gin_files={tmp_path / 'spaces.gin'}") as (_, url):
        script = curl.replace("http://127.0.0.1:9900", url)
        output = subprocess.check_output(["bash", "-e", "-c", script], text=True, env=process_environment(no_proxy="*"))
        assert re.fullmatch(r'\{\}(\{"action":[01]\}){2}\{\}', output) and raw(url, "/")[1]["steps"] == 2
        check = "\nimport sys; assert 'tensorflow' not in sys.modules"
        result = python("-c", client.replace("http://127.0.0.1:9900", url) + check)
        assert result.returncode == 0 and raw(url, "/")[1]["steps"] > 100, result.stderr


@pytest.mark.full
def test_a_stop_keeps_every_acknowledged_step_and_a_kill_those_of_the_last_checkpoint(tmp_path):
    def count_until_refused(url, first):
        """Each step's reward is a number of its own."""
        client = dlm.PolicyClient(url, timeout=3)
        acknowledged = []
        with contextlib.suppress(ConnectionError):
            episode = client.start_episode()
            client.get_action(episode, [0, 0, 0])
            while True:
                client.log_returns(episode, first + len(acknowledged))
                client.get_action(episode, [0, 0, 0])
                acknowledged.append(first + len(acknowledged))
                if first == 1 and len(acknowledged) == 150:
                    process.send_signal(signal.SIGTERM)
        return acknowledged

    changes = {"DQNAgent.gamma": 0.0, "Runner.checkpoint_period": 50, "DQNAgent.min_replay_history": 10**6}
    with serving(tmp_path, *new_run(changes)) as (process, url), concurrent.futures.ThreadPoolExecutor() as pool:
        sent = [step for each in pool.map(count_until_refused, [url] * 3, [1, 10**4, 10**5]) for step in each]
        assert process.wait() == 143
    port = f"--port={url.rpartition(':')[2]}"
    with serving(tmp_path, port) as (process, _):
        assert raw(url, "/")[1] == {"training": True, "open_episodes": 0, "steps": len(sent)}
        client = dlm.PolicyClient(url)
        episode = client.start_episode()
        for _ in range(120):
            client.get_action(episode, [0, 0, 0])
    saved = run_contents(tmp_path)
    checkpoint = RunFolder(tmp_path).resume()
    chunks = {name: read() for name, read in checkpoint.replay_chunks().items()}
    rewards = np.concatenate([chunks[name]["rewards"] for name in chunks if name.startswith("steps")])
    assert sorted(rewards[rewards > 0]) == sorted(sent)
    assert saved["agent"]["steps"] in ((len(sent) + 118) // 50 * 50, len(sent) + 119)
    assert saved["agent"]["replay"]["window_count"] == saved["agent"]["steps"] - 1  # one waits for its second reward
    with serving(tmp_path, port), pytest.raises(client.EpisodeGone, match="server stopped"):
        client.get_action(episode, [0, 0, 0])


@pytest.mark.full
def test_a_run_ends_with_its_metrics_and_is_then_served_as_stored(tmp_path, capsys):
    with serving(tmp_path, *new_run({"Runner.num_iterations": 1})) as (process, url):
        client = dlm.PolicyClient(url, timeout=10)
        for seed in range(500):
            if seed == 499:
                play(client, seed, training_enabled=False)
            play(client, seed)
        assert process.wait() == 0
    (row,) = rows(tmp_path)
    assert (row["train_episodes"], row["eval_episodes"], row["eval_return"], row["updates"]) == (500, 1, 1, 234)
    assert main(["train", f"--base_dir={tmp_path}", "--gin_files=classic/dqn.gin"]) == 1
    assert "made by `dopamine-lm serve`" in capsys.readouterr().err
    stored = files_in(tmp_path)
    with serving(tmp_path, "--no_train", DOPAMINE_LM_TOKEN=TOKEN) as (process, url):
        assert [play(dlm.PolicyClient(url, TOKEN), seed) for seed in (0, 1)] == [0, 1]
        with pytest.raises(ValueError, match="401"):
            dlm.PolicyClient(url, TOKEN + "x").start_episode()
        process.terminate()
        assert process.wait() == 143
    assert files_in(tmp_path) == stored


@pytest.mark.parametrize(
    ("arguments", "token", "message"),
    [
        (["--host=0.0.0.0"], "", "DOPAMINE_LM_TOKEN"),
        (["--host="], "", "DOPAMINE_LM_TOKEN"),
        ([], "short", "16 or more"),
        (["--no_train"], "", "no run in"),
        (["--checkpoint=best"], "", "without --no_train"),
    ],
)
def test_a_server_that_should_not_start_says_why(tmp_path, capsys, monkeypatch, arguments, token, message):
    monkeypatch.setenv("DOPAMINE_LM_TOKEN", token)
    assert main(["serve", f"--base_dir={tmp_path}", "--port=0", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_a_run_of_train_is_not_continued_by_clients(tmp_path, capsys):
    train(
        tmp_path, CARTPOLE | {"Runner.num_iterations": 1, "Runner.training_steps": 8, "Runner.evaluation_episodes": 0}
    )
    assert main(["serve", f"--base_dir={tmp_path}", "--port=0"]) == 1
    assert "made by `dopamine-lm train`" in capsys.readouterr().err
