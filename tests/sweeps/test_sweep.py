import concurrent.futures
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import CARTPOLE, cli, files_in, flags, process_environment, rows
from run_contents import assert_same_run, run_contents

import dopamine_lm as dlm
from dopamine_lm.cli import main
from dopamine_lm.sweeps import folder, sweep, worker
from dopamine_lm.sweeps.grid import Plan

TRAPPED = ["--gin_bindings=import fatal_env", "--gin_bindings=create_environment.wrappers = [@Trap]"]
COMMON = ["sweep", "--gin_files=agents/dqn.gin", "--cpus_per_run=1", *flags(CARTPOLE), *TRAPPED]
WAITING = [*COMMON, "--gin_bindings=Trap.action = 'wait'"]


def summaries(output):
    return [json.loads(line) for line in output.splitlines()]


def wait_until(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline and (process is None or process.poll() is None)
        time.sleep(0.1)


def trapped(tmp_path):
    return [psutil.Process(int(path.name.split("_")[1])) for path in tmp_path.glob("trapped_*")]


@contextlib.contextmanager
def started(*arguments, cwd):
    command = [sys.executable, "-m", "dopamine_lm", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=cwd, env=process_environment()) as process:
        try:
            yield process
        finally:
            (cwd / "released").touch()
            process.kill()


@pytest.mark.full
def test_a_dead_run_continues_a_failing_one_stops_no_other_and_a_second_start_does_what_is_left(tmp_path):
    command = [*COMMON, "--base_dir=s", "--gin_bindings=Trap.action = 'die'", "--grid=DQNAgent.gamma = [0.9, 7]"]
    result = cli(*command, cwd=tmp_path)
    good, bad = summaries(result.stdout)
    assert result.returncode == 1 and "1 of 2 runs failed" in result.stderr and "1 done, 1 failed" in result.stderr
    assert (good["status"], good["restarts"], good["steps"]) == ("done", 1, 200)
    assert bad["status"] == "failed" and "DQNAgent.gamma must be" in bad["error"]
    log = Path(good["base_dir"], "sweep.log").read_text()
    assert (log.count("Starting on"), log.count("iteration 0 "), log.count("iteration 1 ")) == (2, 1, 1)

    before = files_in(good["base_dir"])
    result = cli(*command[:-1], "--grid=DQNAgent.gamma = [0.9]", "--seeds=0,1", cwd=tmp_path)
    assert result.returncode == 0 and [each["status"] for each in summaries(result.stdout)] == ["done", "done"]
    assert files_in(good["base_dir"]) == before
    metrics = dlm.load_metrics(tmp_path / "s")
    assert metrics[["method", "DQNAgent.gamma", "seed", "steps"]].to_numpy().tolist() == [
        ["gamma=0.9", 0.9, seed, steps] for seed in (0, 1) for steps in (100, 200)
    ]


@pytest.mark.full
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_runs_save_and_stop_with_their_sweep(tmp_path, number, status):
    command = [*WAITING, "--base_dir=s", "--gin_bindings=Runner.num_iterations = 100000"]
    with started(*command, cwd=tmp_path) as process:
        wait_until(lambda: trapped(tmp_path), process)
        assert "in use by another process" in cli(*command, cwd=tmp_path).stderr
        process.send_signal(number)
        (tmp_path / "released").touch()
        assert process.wait(120) == status
    wait_until(lambda: "Stopped and saved" in (tmp_path / "s/seed_0/sweep.log").read_text())


@pytest.fixture
def two_nodes(ray_on_loopback):
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        nodes = [cluster.add_node(num_cpus=1, num_gpus=1, node_ip_address="127.0.0.1") for _ in range(2)]
        yield cluster, nodes[1]
    finally:
        cluster.shutdown()


@pytest.mark.full
def test_a_ray_address_where_nothing_listens_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was left to retry."))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert main(["sweep", f"--base_dir={tmp_path}", "--gin_files=classic/dqn.gin", f"--ray_address={address}"]) == 1
    assert f"Cannot connect to Ray at {address}" in capsys.readouterr().err


@pytest.mark.full
def test_a_sweep_on_ray_loses_a_node_and_ends_as_the_local_one(tmp_path, two_nodes):
    cluster, second_node = two_nodes
    command = [*WAITING, "--grid=DQNAgent.gamma = [0.9, 0.5, 7]"]
    on_ray = ["--base_dir=ray", f"--ray_address={cluster.address}", "--gpus_per_run=0.5"]
    with started(*command, *on_ray, cwd=tmp_path) as process:
        wait_until(lambda: len(trapped(tmp_path)) == 2, process)
        assert [run.environ()["CUDA_VISIBLE_DEVICES"] for run in trapped(tmp_path)] == ["0", "0"]
        raylet = psutil.Process(second_node.all_processes["raylet"][0].process.pid)
        victims = raylet.children(recursive=True)
        assert len(set(victims) & set(trapped(tmp_path))) == 1
        for victim in (raylet, *victims):
            with contextlib.suppress(psutil.NoSuchProcess):
                victim.kill()
        (tmp_path / "released").touch()
        remote = summaries(process.communicate(timeout=600)[0])
        assert process.returncode == 1
    local = summaries(cli(*command, "--base_dir=local", cwd=tmp_path).stdout)
    assert [each["status"] for each in remote] == [each["status"] for each in local] == ["done", "done", "failed"]
    assert sum(each["restarts"] for each in remote[:2]) == 1
    for there, here in zip(remote[:2], local[:2], strict=True):
        assert Path(there["base_dir"], "sweep.log").read_text().count("iteration 0 ") == 1
        assert_same_run(there["base_dir"], here["base_dir"])
    assert run_contents(local[0]["base_dir"])["metrics"] != run_contents(local[1]["base_dir"])["metrics"]
    assert len(rows(remote[0]["base_dir"])) == 2


@pytest.mark.full
def test_a_run_on_ray_sees_no_gpu_that_it_did_not_ask_for_and_saves_when_its_sweep_stops(tmp_path, two_nodes):
    command = [*WAITING, "--base_dir=s", "--gin_bindings=Runner.num_iterations = 100000"]
    with started(*command, f"--ray_address={two_nodes[0].address}", cwd=tmp_path) as process:
        wait_until(lambda: trapped(tmp_path), process)
        assert [run.environ()["CUDA_VISIBLE_DEVICES"] for run in trapped(tmp_path)] == [""]
        process.terminate()
        (tmp_path / "released").touch()
        assert process.wait(120) == 143
    wait_until(lambda: "Stopped and saved" in (tmp_path / "s/seed_0/sweep.log").read_text())


class ScriptedPool:
    def __init__(self, kind):
        self.kind = kind
        self.submitted = []

    def submit(self, job):
        self.submitted.append(job)
        future = concurrent.futures.Future()
        future.set_result(worker.Ending(self.kind, "scripted"))
        return future

    def ending(self, future):
        return future.result()

    def close(self):
        pass


def attempts(tmp_path, kind, plan):
    pool = ScriptedPool(kind)
    statuses = sweep.run_sweep(tmp_path, plan.jobs(tmp_path, tmp_path), lambda: pool)
    return len(pool.submitted), [status.state for status in statuses]


def test_a_signal_stops_a_sweep_that_is_still_making_its_folders(tmp_path, monkeypatch):
    enrol = folder.enrol
    monkeypatch.setattr(folder, "enrol", lambda job: (enrol(job), signal.raise_signal(signal.SIGTERM)))
    with pytest.raises(SystemExit, match="143"):
        attempts(tmp_path, "done", Plan(seeds=range(50)))
    assert [path.name for path in tmp_path.glob("seed_*")] == ["seed_0"]


def test_a_run_that_always_dies_fails(tmp_path):
    assert attempts(tmp_path, "died", Plan()) == (3, ["failed"])


def test_a_finished_run_starts_again_only_when_its_settings_change(tmp_path):
    plan = Plan(["mine.gin"])
    file = tmp_path / "mine.gin"
    for text, expected in (("= 1", 1), ("=1  # the same", 0), ("= 2", 1)):
        file.write_text(f"Runner.num_iterations {text}")
        assert attempts(tmp_path, "done", plan) == (expected, ["done"])


def test_a_worker_refuses_a_folder_that_is_not_shared_and_files_that_changed(tmp_path):
    (tmp_path / "mine.gin").write_text("DQNAgent.gamma = 0.9")
    (job,) = Plan(["mine.gin"]).jobs(tmp_path / "s", tmp_path)
    assert "cannot see" in worker.attempt(job, 1, Path.cwd()).reason
    folder.enrol(job)
    (tmp_path / "mine.gin").write_text("DQNAgent.gamma = 0.5")
    assert "have changed" in worker.attempt(job, 1, Path.cwd()).reason


def test_a_file_as_windows_saves_it_gives_the_flags_runs(tmp_path):
    grid = ["gin_files = ['classic/dqn.gin', ['classic/dqn.gin', 'agents/c51.gin']]", "Adam.learning_rate = [1e-3, .5]"]
    text = f'Gin_Bindings = "Runner.num_envs = 2"\r\n\r\nseeds = [3, 4]\r\ngrid = {json.dumps(grid)}\r\n'
    (tmp_path / "s.toml").write_text(text, encoding="utf-8-sig", newline="")
    jobs = Plan().after(tmp_path / "s.toml").jobs(tmp_path, tmp_path)
    assert jobs == Plan([], ["Runner.num_envs = 2"], grid, [3, 4]).jobs(tmp_path, tmp_path)
    assert len({job.folder for job in jobs}) == 8 and [job.seed for job in jobs] == [3] * 4 + [4] * 4
    assert jobs[3].gin_files == ("classic/dqn.gin", "agents/c51.gin")
    assert jobs[3].gin_bindings == ("Runner.num_envs = 2", "Adam.learning_rate = 0.5")
    assert {job.folder for job in Plan(grid=grid[::-1], seeds=[3, 4]).jobs(tmp_path, tmp_path)} == {
        job.folder for job in jobs
    }


def test_any_value_gets_a_folder_of_its_own_inside_the_sweep(tmp_path):
    values = ["../../up", "a/b", "A/B", "a b", "日本", "中国", "x" * 999, "$(id)", ""]
    jobs = Plan(grid=[f"create_environment.name = {values!r}"]).jobs(tmp_path, tmp_path)
    assert len({str(job.folder).lower() for job in jobs}) == len(values)
    assert all(job.folder.resolve().parents[1] == tmp_path and len(job.folder.parent.name) < 99 for job in jobs)
    parts = Plan(grid=["DQNAgent.encoder = [@MLP, @a/MLP(), {'b': (%c,)}]"]).jobs(tmp_path, tmp_path)
    assert [job.point["DQNAgent.encoder"] for job in parts] == ["@MLP", "@a/MLP()", "{'b': (%c,)}"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid=DQNAgent.gamma = 0.9"], "An axis reads"),
        (["--grid=DQNAgent.gamma = []"], "An axis reads"),
        (["--grid=MLP.hidden_sizes = (64, 64)"], "An axis reads"),
        (["--grid=Runner.seed = [1, 2]"], "--seeds"),
        (["--gin_bindings=Runner.seed = 1"], "--seeds"),
        (["--grid=A.b = [1]", "--grid=A.b = [2]"], "two axes"),
        (["--grid=gin_files = ['classic/dqm.gin']"], "Did you mean 'classic/dqn.gin'"),
        (["--seeds=0-4"], "whole numbers"),
        (["--gpus_per_run=1"], "needs --ray_address"),
        ([f"--grid=A.{name} = {list(range(99))}" for name in "abcdef"], "the limit is 10,000"),
        (["--sweep_file=misspelt.toml"], "Did you mean 'seeds'"),
        (["--sweep_file=broken.toml"], "line 1"),
        (["--sweep_file=nested.toml"], "nested.toml nests brackets"),
        (["--sweep_file=absent.toml"], "cannot be read"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("misspelt.toml").write_text("seed = [0]")
    Path("nested.toml").write_text("seeds = " + "[" * 5000)
    Path("broken.toml").write_text("seeds: [0]\n")
    assert main(["sweep", "--base_dir=s", *arguments]) == 1
    assert message in capsys.readouterr().err and not os.path.exists("s")
