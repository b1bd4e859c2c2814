"""Reading and writing data sets."""

import gzip
import json
import tracemalloc

import gymnasium
import helpers
import numpy as np
import pytest
from helpers import bindings, cli, flags

import dopamine_lm as dlm
from dopamine_lm.errors import UserError
from dopamine_lm.offline.dataset import Dataset
from dopamine_lm.offline.formats import read_episodes
from dopamine_lm.utils import json_files, machine_memory

GOOD = {"observations": ["é", "b", "c"], "actions": ["x", "y"], "rewards": [0.0, 1.0], "terminated": True}
LINE = json.dumps(GOOD, ensure_ascii=False)


def read(tmp_path, content, name="data.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(e.observations, e.actions, e.rewards, e.terminated) for e in read_episodes(tmp_path / name)]


@pytest.mark.parametrize("chunk", [1, 7, 2**20])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f"{LINE}\n{LINE}"),
        ("a.json", f"\ufeff\r\n{LINE}\r\n\r\n  \r\n{LINE}\r\n"),
        ("a.jsonl", json.dumps([GOOD, GOOD], indent=2)),
        ("a.jsonl", f"[{LINE}]\n[{LINE}]"),
        ("a.jsonl", LINE * 2),
        ("a.json", json.dumps(GOOD, indent=2) * 2),
        ("a.JSONL.GZ", gzip.compress(f"\ufeff[{LINE},{LINE}]".encode())),
        ("a.jsonl", f"{LINE}\n" + LINE.replace(".0", "").replace("true", "1").replace("rewards", "Rewards")),
    ],
)
def test_files_as_people_have_them(tmp_path, monkeypatch, chunk, name, content):
    monkeypatch.setattr(json_files, "_CHUNK", chunk)
    assert read(tmp_path, content, name) == [tuple(GOOD.values())] * 2


def changed(**fields):
    return f"{LINE}\n\n" + json.dumps({name: value for name, value in (GOOD | fields).items() if value != "absent"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (changed(rewards=[1]), "data.jsonl, line 3: the field rewards should have 2 items, and has 1"),
        (changed(rewards=[1, float("nan")]), r"line 3: the field rewards\[1\] should be a finite number, and is nan"),
        (changed(rewards=[1, "2"]), r"rewards\[1\] should be a finite number"),
        (changed(observations=["a", "b"]), "observations should have 3 items"),
        (changed(terminated="absent"), "line 3: the field terminated is missing"),
        (changed(terminated=[False, True]), "terminated should be true or false"),
        (changed(actions=[0.5, 1]), r"actions\[0\] should be a string, a whole number or a list"),
        (changed(actions=[]), "actions is empty"),
        (changed(valid_actions=[["x"], "y", []]), r"valid_actions\[1\] should be a list"),
        (f"{LINE}\n{LINE[:-1]}\n{LINE}", rf"line 2, is not JSON: Expecting ',' delimiter \(column {len(LINE)}\)"),
        (f"{LINE[:-1]}\n{LINE}", r"line 1, is not JSON: .*\(noticed on line 2\)"),
        (f"[{LINE},\n{LINE[:-1]}\n{LINE}]", r"line 2, is not JSON: .*\(noticed on line 3\)"),
        (changed(rewards=7), "the field rewards should be a list, and is 7"),
        (changed(rewards=[0, 1e39]), r"rewards\[1\] should be a finite number"),
        (changed(actions=[1, 1 + 1e-12]), r"actions\[1\] should be a string, a whole number or a list"),
        (changed(terminated="true"), "terminated should be true or false"),
        (f"[\n{LINE},\n7]", "line 3, item 2: a record should be an object, and is 7"),
        (f"[{LINE},\n{LINE}", "line 2, is not JSON: the array needs ','"),
        ('{"obs": []}', r"line 1: the fields \['obs'\] are of no format"),
        ('{"lines": [{"role": "Seller", "text": "Hi."}]}', "line 1: the field output is missing"),
        ('{"lines": ["no question"], "correct": true}', r"lines\[0\] should be a question"),
        ('{"lines": ["\\ud800"], "correct": true}', r"lines\[0\] should be a question"),
        ('[{"state": "a", "action": "b", "done": true}]', r"the field \[0\].reward is missing"),
        ('{"text_history": ["a","b","c","d"], "rewards": [0,0], "dones": [1,0]}', "dones ends the episode at index 0"),
        ("[" * 100_000, "cannot be read as JSON"),
        (gzip.compress(LINE.encode()), "not UTF-8.*end its name in .gz"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_a_bad_record_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "episode,action\n0,1\n", "a.csv has the columns episode, action. Name those"),
        ("a.tsv", '"episode"\t"action"\n0\t1', "a.tsv has the columns episode, action. Name those"),
        ("a.csv.gz", gzip.compress(b"episode,action\n", mtime=0), "a.csv.gz has no rows"),
        ("a.parquet", b"PAR1\x15\xff", "a.parquet cannot be read"),
        ("a.npz", b"PK\3\4\xff", "a.npz cannot be read"),
        ("a.hdf5", b"\x89HDF", "a.hdf5 is an HDF5 file. Runner.dataset reads CSV"),
    ],
)
def test_a_file_is_read_as_its_name_says_unless_it_holds_json(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=message):
        Dataset(tmp_path / name)
    (tmp_path / name.removesuffix(".gz")).write_text(LINE, encoding="utf-8")
    assert Dataset(tmp_path / name.removesuffix(".gz")).returns == [1]


def test_a_cut_archive_an_empty_file_and_an_endless_record(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"a\.gz cannot be read"):
        read(tmp_path, gzip.compress(LINE.encode())[:-9], "a.gz")
    assert read(tmp_path, " [ ] ") == []
    with pytest.raises(UserError, match="holds no episodes"):
        Dataset(tmp_path / "data.jsonl")
    monkeypatch.setattr(json_files, "LONGEST_RECORD", 50)
    with pytest.raises(UserError, match="line 1: a record is longer than the limit of 50"):
        read(tmp_path, LINE)


def test_values_are_read_as_the_file_has_them(tmp_path):
    actions = [1, 2.0, True, 2**70, "\ud800", [1, 2], [[1], [2]]]
    record = {"observations": [0] * 8, "actions": actions, "rewards": [1, True, -0.0, 0.1, 0, 0, 0], "terminated": 1.0}
    expected = [([0] * 8, actions, [1.0, 1.0, -0.0, 0.1, 0.0, 0.0, 0.0], True)]
    assert ascii(read(tmp_path, json.dumps(record))) == ascii(expected)


def peak_bytes_of_reading(path):
    tracemalloc.start()
    try:
        for _ in json_files.read_records(path, "data set"):
            pass
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_json_lines_are_streamed_and_an_array_is_held_only_as_text(tmp_path, monkeypatch):
    records = [{"observations": [[0.5]] * 200}] * 300
    (tmp_path / "lines").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "array").write_text(json.dumps(records))
    size = (tmp_path / "array").stat().st_size
    monkeypatch.setattr(json_files, "_CHUNK", 2**14)
    assert peak_bytes_of_reading(tmp_path / "lines") < size / 3
    assert peak_bytes_of_reading(tmp_path / "array") < size * 3
    monkeypatch.setattr(machine_memory, "machine_bytes", lambda: size)
    with pytest.raises(UserError, match=r"array needs over .* Save it as JSON Lines"):
        peak_bytes_of_reading(tmp_path / "array")


def step(state, action, reward, done):
    return {"state": state, "action": action, "reward": reward, "done": done}


def line(role, text):
    return {"role": role, "text": text}


HISTORY = {"text_history": ["a", "x", "b", "y", "c"]}
WORDLE = [["Wordle:\n", 0], ["c r a n e\n", 1], ["b y b b g\n", 0], ["s t a r e\n", 1], ["g g g g g\n", 0]]
SALE = [line("Dealer", "Hello."), line("Buyer", "Hi."), line("Buyer", "A van?"), line("Dealer", "$18,000.")]
BUYER = {"buyer_info": {"budget": 30000}}
LMRL_SAMPLES = {
    "maze or chess": ([step("a", "x", -1, False), step("b", "y", 0, True)], (["a", "b", "b"], ["x", "y"], [-1, 0], 1)),
    "a cut maze": ([step("a", "x", -1, False) | {"next_state": "b"}], (["a", "b"], ["x"], [-1], 0)),
    "walls only": (
        HISTORY | {"rewards": [0, -1, 0, -2, 0], "dones": [0, 0, 0, 1, 0]},
        (["a", "b", "c"], ["x", "y"], [-1, -2], 1),
    ),
    "Text-Nav": (HISTORY | {"rewards": [0, 1], "dones": [False, False]}, (["a", "b", "c"], ["x", "y"], [0, 1], 0)),
    "Wordle": (
        {"sequence": WORDLE, "reward": [-1, 0, 0, 0], "done": True},
        (["Wordle:", "b y b b g", "g g g g g"], ["c r a n e\n", "s t a r e\n"], [-1, 0], 1),
    ),
    "chess to clone": ({"from_state": "fen", "action": "Qh5"}, (["fen", ""], ["Qh5"], [0], 1)),
    "endgames to clone": ({"in_text": "fen", "out_text": "Qh5"}, (["fen", ""], ["Qh5"], [0], 1)),
    "questions": (
        {"lines": ["Big? Or small? No.", "Is it Oslo? Yes."], "correct": True, "word": ["Oslo"]},
        (["", "No.", "Yes."], ["Big? Or small?", "Is it Oslo?"], [-1, 0], 1),
    ),
    "cut questions": ({"lines": ["Big? No."], "correct": False}, (["", "No."], ["Big?"], [-1], 0)),
    "twenty wrong questions": (
        {"lines": ["Big? No."] * 20, "correct": False},
        ([""] + ["No."] * 20, ["Big?"] * 20, [-1] * 20, 1),
    ),
    "a sale": (
        BUYER | {"lines": SALE, "output": {"car_bought": True, "msrp": 20000, "buy_price": 18000}},
        (["", "Hi.\nA van?", ""], ["Hello.", "$18,000."], [0, 18 / 25], 1),
    ),
    "a buyer who leaves": (
        BUYER | {"lines": [line("Seller", "Hello."), *SALE[:2]], "output": {"car_bought": False, "msrp": 20000}},
        (["", "Hi."], ["Hello. Hello."], [-0.5], 1),
    ),
    "no price": (
        {"buyer_info": {}, "lines": SALE[:2], "output": {"car_bought": False, "msrp": None, "buy_price": None}},
        (["", "Hi."], ["Hello."], [0], 1),
    ),
}


@pytest.mark.parametrize("name", LMRL_SAMPLES)
def test_lmrl_gyms_formats_in_either_container(tmp_path, name):
    record, expected = LMRL_SAMPLES[name]
    assert read(tmp_path, f"{json.dumps(record)}\n" * 2, "lines.json") == [expected] * 2
    assert read(tmp_path, json.dumps([record] * 2), "array.jsonl") == [expected] * 2


def test_chess_moves_keep_their_rewards_and_make_games(tmp_path):
    moves = [("a", "x", 0, False), ("b", "y", 1, True), ("c", "z", 0, False)]
    records = [dict(zip(("from_state", "action", "reward", "done"), move, strict=True)) for move in moves]
    won = (["a", "b", ""], ["x", "y"], [0, 1], True)
    cut = (["c", "c"], ["z"], [0], False)
    assert read(tmp_path, json.dumps(records)) == [won, cut]


def test_fields_that_we_do_not_read_are_listed(tmp_path):
    (tmp_path / "data").write_text(json.dumps(GOOD | {"valid_action": []}))
    assert "['valid_action'] are not read" in str(Dataset(tmp_path / "data"))


def test_the_best_episodes_and_the_held_out_ones(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(json.dumps(GOOD | {"rewards": [0, number // 2]}) for number in range(20)))
    dataset = Dataset(path, best_fraction=0.25, held_out_fraction=0.5)
    training, held_out = dataset.split(holds_out=True)
    assert np.flatnonzero(training.chosen).tolist() == [14, 16, 18] and training.transitions == 6
    assert [episode.place for episode in dataset.episodes(held_out)] == [f"{path}, line {n}" for n in (16, 18, 20)]
    assert dataset.split(holds_out=False)[0].episodes == 6
    path.write_text(LINE)
    with pytest.raises(UserError, match="grew shorter"):
        list(dataset.episodes(training))


def collect(path, game, episodes, scripted=False, epsilon=None):
    options = ["--scripted"] if scripted else []
    if epsilon is not None:
        options.append(f"--epsilon={epsilon}")
    return helpers.collect(path, episodes, *helpers.flags({"create_environment.name": game}), *options)


def test_scripted_policies_and_random_moves(tmp_path):
    maze = "dopamine_lm/Maze-v0"
    assert collect(tmp_path / "best", maze, 25, scripted=True)["mean_return"] == pytest.approx(-6.84)
    mixed = collect(tmp_path / "mixed", maze, 50, True, 0.5)
    random = collect(tmp_path / "random", maze, 50)
    assert random["mean_return"] < -60 and -30 < mixed["mean_return"] < -10
    assert collect(tmp_path / "wordle.gz", "dopamine_lm/Wordle-v0", 20, scripted=True)["mean_return"] > -4
    with pytest.raises(UserError, match="CartPole-v1 has no method scripted_action"):
        collect(tmp_path / "none", "CartPole-v1", 1, scripted=True)
    with pytest.raises(UserError, match="exists already"):
        collect(tmp_path / "best", maze, 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "mixed", "random", "wordle.gz"]


@pytest.mark.full
def test_the_command_writes_what_it_reports(tmp_path):
    result = cli("collect", f"--output={tmp_path}/a/b.jsonl.gz", *flags({"create_environment.name": "Taxi-v4"}))
    episodes = list(read_episodes(tmp_path / "a/b.jsonl.gz"))
    assert json.loads(result.stdout) == {
        "episodes": 100,
        "transitions": sum(len(episode.actions) for episode in episodes),
        "mean_return": pytest.approx(np.mean([sum(episode.rewards) for episode in episodes])),
    }
    first = episodes[0]
    assert all(action in allowed for action, allowed in zip(first.actions, first.valid_actions, strict=False))
    assert min(map(len, first.valid_actions)) < 6


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
def test_a_minari_data_sets_masks_are_read(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    infos = {"action_mask": np.eye(6, dtype=np.int8)[[4, 2]]}
    buffer = EpisodeBuffer(0, 0, None, [7, 8], [4], [1.0], [False], [True], infos)
    minari.create_dataset_from_buffers("toy/masks-v0", [buffer], env=gymnasium.make("Taxi-v4"))
    assert [episode.valid_actions for episode in read_episodes("minari:toy/masks-v0")] == [[[4], [2]]]


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1"])
def test_a_minari_data_set_trains_without_its_environment(tmp_path, monkeypatch, name):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env = gymnasium.make(name)
    buffers = []
    for seed in range(20):
        observations = [env.reset(seed=seed)[0]]
        steps = []
        while not (steps and steps[-1][1]):
            observation, *outcome, _ = env.step(1)
            observations.append(observation)
            steps.append(outcome)
        columns = tuple(map(np.array, zip(*observations, strict=True))) if name == "Blackjack-v1" else observations
        rewards, terminations, truncations = map(list, zip(*steps, strict=True))
        buffers.append(EpisodeBuffer(seed, seed, None, columns, [1] * len(steps), rewards, terminations, truncations))
    minari.create_dataset_from_buffers("toy/data-v0", buffers, env=env)
    read_back = list(read_episodes("minari:toy/data-v0"))
    assert [episode.rewards for episode in read_back] == [buffer.rewards for buffer in buffers]
    assert np.array_equal(read_back[-1].observations, observations) and read_back[-1].terminated
    settings = {"Runner.dataset": "minari:toy/data-v0", "Runner.num_iterations": 1, "Runner.training_steps": 64}
    dlm.train(tmp_path / "run", "offline/cloning.gin", bindings(settings))
    assert dlm.load_metrics(tmp_path / "run").eval_agreement.item() == 1
    with pytest.raises(UserError, match="minari:toy/other-v0"):
        Dataset("minari:toy/other-v0")
