import contextlib
import errno
import itertools
import json
import os
import shutil

import numpy as np
import pytest
import safetensors
from helpers import CARTPOLE, files_in, rows, train
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.runs.checkpoint import sealed
from dopamine_lm.runs.checkpoints import Checkpoints

SETTINGS = {**CARTPOLE, "Runner.num_iterations": 3}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    train(folder, SETTINGS)
    return folder


@pytest.fixture
def run(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "run")


def save(checkpoints, number, **options):
    """Saves a checkpoint with one chunk of its own, and one that it shares with the checkpoint before."""
    content = {"number": np.array([number])}
    chunks = {f"rows-{start}-{start + 1}": lambda: content for start in (number - 1, number)}
    checkpoints.save({"steps": number, "ends_iteration": number}, content, content, chunks, **options)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


class Crash(BaseException):
    pass


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("failure", [Crash(), OSError(errno.ENOSPC, "No space left on device")], ids=["crash", "full"])
@pytest.mark.parametrize("earlier", [0, 3])
def test_a_failure_at_any_write_leaves_a_usable_checkpoint(tmp_path, failure, earlier):
    for fatal_call in itertools.count():
        root = tmp_path / str(fatal_call)
        calls = itertools.count()
        checkpoints = Checkpoints(root)
        for number in range(1, earlier + 1):
            save(checkpoints, number)

        def failing(function, calls=calls, fatal_call=fatal_call):
            def call(*arguments, **keywords):
                if next(calls) == fatal_call:
                    raise failure
                return function(*arguments, **keywords)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("fsync", "rename", "mkdir", "unlink"):
                patch.setattr(os, name, failing(getattr(os, name)))
            with contextlib.suppress(type(failure)):
                save(checkpoints, earlier + 1)
        if next(calls) <= fatal_call:  # the save made fewer calls than that
            break
        checkpoints = Checkpoints(root)
        reached = checkpoints.resume().training()["number"][0] if checkpoints.any_saved() else 0
        assert reached in (earlier, earlier + 1)
        for number in range(reached + 1, 7):
            save(checkpoints, number)
        assert len(files_in(root)) == 2 * 3 + 3  # two checkpoints and their three chunks: nothing is left over
    assert fatal_call >= 8


def test_a_full_disk_stops_the_run_with_a_message_and_it_continues_later(tmp_path, reference, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"No space left.*intact"):
        dlm.load_gin_configs([], [f"{name} = {value!r}" for name, value in SETTINGS.items()])
        dlm.Runner(tmp_path, callbacks=[lambda metrics: patch.setattr(os, "fsync", full)]).run_experiment()
    assert len(rows(tmp_path)) == 1
    train(tmp_path, SETTINGS)
    assert_same_run(tmp_path, reference)


def test_the_best_and_the_kept_policies_outlive_their_checkpoints(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for number, score in enumerate([1, 2, 9, 3, 4, 5, 6], start=1):
        save(checkpoints, number, score=score, keep=number == 1)
    numbers = {which: Checkpoints(tmp_path).policy(which)[1]["number"][0] for which in ("latest", "Best", 1, "6")}
    assert numbers == {"latest": 7, "Best": 3, 1: 1, "6": 6}
    assert [path.parent.name for path in sorted(tmp_path.glob("*/training*"))] == ["000006", "000007"]
    with pytest.raises(UserError, match="There are: latest, best, 1, 3, 6, 7"):
        checkpoints.policy(4)


def test_the_best_policy_survives_a_fallback(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    for number, score in enumerate([5, 1, 1, 9], start=1):
        save(checkpoints, number, score=score)
    flip_a_bit(tmp_path / "000004/manifest.json")
    with pytest.warns(RunWarning):
        assert Checkpoints(tmp_path).policy("best")[1]["number"] == 1


@pytest.mark.parametrize(
    "damage", [flip_a_bit, lambda path: path.write_bytes(b""), os.unlink], ids=["bit", "empty", "gone"]
)
@pytest.mark.parametrize("pattern", ["000003/manifest*", "000003/policy*", "000003/training*", "replay/000003-steps*"])
def test_a_damaged_newest_checkpoint_is_skipped_and_never_deleted(run, pattern, damage):
    root = run / "checkpoints"
    damage(next(root.glob(pattern)))
    newest = {path: content for path, content in files_in(root).items() if "000003" in str(path)}
    checkpoints = Checkpoints(root)
    with pytest.warns(RunWarning, match="damaged.*from step 200"):
        assert checkpoints.resume().name == "000002"
    for number in range(4, 8):
        save(checkpoints, number)
    assert newest.items() <= files_in(root).items()


@pytest.mark.filterwarnings("ignore:.*went past the checkpoint")
def test_a_run_that_falls_back_still_ends_exactly(run, reference):
    flip_a_bit(run / "checkpoints/000003/policy.safetensors")
    with pytest.warns(RunWarning, match="damaged"):
        fallen_back = dlm.load_policy(run).q_values([0.1] * 4)
    assert (fallen_back == dlm.load_policy(reference, 1).q_values([0.1] * 4)).all()
    with pytest.warns(RunWarning, match="damaged"):
        train(run, SETTINGS)
    assert_same_run(run, reference)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda run: [flip_a_bit(path) for path in run.glob("checkpoints/*/training*")],
            "No checkpoint.*training.*checksum",
        ),
        (lambda run: shutil.rmtree(run / "checkpoints/replay"), "No checkpoint.*replay.*No such file"),
        (lambda run: shutil.rmtree(run / "checkpoints"), "will not restart it from zero"),
        (lambda run: (run / "format.json").write_text('{"format_version": 4}'), "format version 4, which is newer"),
        (lambda run: (run / "format.json").write_text("{"), "format.json is damaged"),
        (lambda run: (run / "format.json").unlink(), "not a run of ours"),
    ],
)
def test_a_run_that_cannot_continue_says_why_and_changes_nothing(run, damage, message):
    damage(run)
    before = files_in(run)
    with pytest.raises(UserError, match=message):
        train(run, SETTINGS)
    assert files_in(run) == before


def test_a_policy_needs_no_replay_and_no_training_state(run, reference):
    shutil.rmtree(run / "checkpoints/replay")
    (run / "checkpoints/000003/training.safetensors").unlink()
    assert (dlm.load_policy(run).q_values([0.1] * 4) == dlm.load_policy(reference).q_values([0.1] * 4)).all()


def test_a_chunk_is_written_once_and_dropped_when_replay_has_moved_on(run):
    def chunks():
        return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in run.glob("checkpoints/replay/*")}

    before = chunks()
    train(run, {**SETTINGS, "Runner.num_iterations": 4})
    after = chunks()
    assert {name[:6] for name in after} == {"000002", "000003", "000004"}
    assert all(before[name] == after[name] for name in after if not name.startswith("000004"))
    assert "000004-windows-300-400.lz4" in after


def test_checkpoints_are_json_and_safetensors(reference):
    for path in reference.glob("checkpoints/0*/*"):
        if path.suffix == ".json":
            assert json.loads(path.read_text())["steps"] > 0
        else:
            assert safetensors.deserialize(path.read_bytes())


def test_a_manifest_cannot_have_outside_files_deleted(tmp_path):
    root = tmp_path / "checkpoints"
    outside = tmp_path / "notes.txt"
    outside.write_text("mine")
    save(Checkpoints(root), 1)
    manifest = Checkpoints(root).resume().manifest | {"drops": ["../notes.txt", str(outside), "replay/../../notes.txt"]}
    (root / "000001/manifest.json").write_bytes(sealed(manifest))
    checkpoints = Checkpoints(root)
    checkpoints.resume()
    save(checkpoints, 2)
    assert outside.exists()
