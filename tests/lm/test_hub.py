"""Fetching a model, from a Hub of our own on this machine."""

import http.server
import json
import threading

import pytest
from helpers import python, slow

COMMIT = "a" * 40
FILES = {"config.json": b'{"model_type": "gpt2"}', "tokenizer.json": b"{}", "model.safetensors": b"weights"}
FETCH = """
import sys
from dopamine_lm.lm import hub
from dopamine_lm.lm import model_files
hub._SECONDS_TO_ANSWER = float(sys.argv[2])
files = model_files.find_model("some/model", sys.argv[1] or None, model_files.Use.GENERATE, sys.argv[3] == "True")
print(files.revision, *sorted(path.name for path in files.folder.iterdir()))
"""
FETCHED = f"{COMMIT} config.json model.safetensors tokenizer.json\n"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        if self.server.status == "silent":
            self.server.released.wait()
            return
        siblings = [{"rfilename": name} for name in (*FILES, "pytorch_model.bin", "onnx/spiece.model")]
        listing = {"id": "some/model", "sha": COMMIT, "siblings": siblings}
        name = self.path.rsplit("/", 1)[1]
        body = FILES.get(name, json.dumps(listing).encode())
        self.send_response(429 if self.path == self.server.refused_path else self.server.status)
        for header, value in {"X-Repo-Commit": COMMIT, "ETag": f'"{name}"', "Content-Length": len(body)}.items():
            self.send_header(header, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.status = 200
    server.requests = 0
    server.released = threading.Event()
    server.refused_path = None
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}
    variables |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "HF_TOKEN": ""}
    server.fetch = lambda revision="", with_pooling=False: python(
        "-c", FETCH, revision, 0.2 if server.status == "silent" else 60, with_pooling, **variables
    )
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


@pytest.mark.full
def test_a_cached_model_needs_no_hub_and_a_pinned_one_makes_no_request(hub):
    assert hub.fetch().stdout == FETCHED
    hub.status = 429
    hub.requests = 0
    assert hub.fetch(COMMIT).stdout == FETCHED and hub.requests == 0
    result = hub.fetch()
    assert result.stdout == FETCHED and "Using the cached some/model" in result.stderr


@pytest.mark.full
def test_a_cache_without_the_pooling_files_is_completed_even_at_a_pinned_commit(hub, monkeypatch):
    assert hub.fetch().stdout == FETCHED
    monkeypatch.setitem(FILES, "modules.json", b"[]")
    assert hub.fetch(COMMIT).stdout == FETCHED
    assert "modules.json" in hub.fetch(COMMIT, with_pooling=True).stdout


@pytest.mark.parametrize(
    ("status", "cause"),
    [(429, "too many requests"), slow(503, "answered 503"), slow("silent", "timed out"), slow(None, "refused")],
)
def test_without_the_cache_the_real_cause_is_given(hub, status, cause):
    hub.status = status
    if status is None:
        hub.shutdown()
        hub.server_close()
    message = hub.fetch(COMMIT).stderr.splitlines()[-1]
    assert "UserError: The model 'some/model'" in message and cause in message


@pytest.mark.full
def test_a_download_that_breaks_off_is_reported_and_later_completed(hub):
    hub.refused_path = f"/api/models/some/model/revision/{COMMIT}"
    assert "tokenizer.json did not arrive" in hub.fetch().stderr.splitlines()[-1]
    hub.refused_path = None
    assert hub.fetch(COMMIT).stdout == FETCHED
