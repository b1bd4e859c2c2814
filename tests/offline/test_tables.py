"""Tables and arrays with a row for each step."""

import gzip
import io

import gymnasium
import numpy as np
import pandas
import pytest
from helpers import all_transitions, cli, rows, source_of
from run_contents import assert_same_run

import dopamine_lm as dlm
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.offline.dataset import Dataset

pytestmark = pytest.mark.filterwarnings("error::dopamine_lm.errors.RunWarning")

CLEAN = """episode,stock,day,action,reward,terminated
a,10,Mon,hold,1.5,0
b,20,Mon,buy,2,0
a,11,Tue,buy,3,1
b,21.25,Tue,sell,4,0
b,22,Wed,hold,5,0
"""
# The first has ended. The second was cut, so its last row is only where the one before led.
EPISODES = [
    ([(10, "Mon"), (11, "Tue"), (11, "Tue")], ["hold", "buy"], [1.5, 3], True),
    ([(20, "Mon"), (21.25, "Tue"), (22, "Wed")], ["buy", "sell"], [2, 4], False),
]
FRAME = pandas.read_csv(io.StringIO(CLEAN))


def dataset(source, observed=("stock", "day"), **settings):
    return Dataset(source, observation_columns=observed, **settings)


def episodes_of(data):
    return [(each.observations, each.actions, each.rewards, each.terminated) for each in data.kept_episodes()]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="logs.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


VARIANTS = {
    "clean.csv": CLEAN,
    "excel.CSV": "\ufeffsep=,\r\n" + CLEAN.replace("\n", "\r\n") + ",,,,,\r\n",
    "german.csv": CLEAN.replace(",", ";").replace(".", ","),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "padded.csv": CLEAN.replace(",", " , ").replace("\n", ",,\n\n"),
    "header.csv": CLEAN.replace("episode,stock", "Episode, STOCK").replace("terminated", "Done"),
    "words.csv": CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",TRUE\n"),
    "with_index.csv": FRAME.to_csv(),
    "a.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "a.parquet": FRAME.set_index("episode").to_parquet(),
    "a.parquet.gz": gzip.compress(FRAME.to_parquet(), mtime=0),
    "inner.parquet.gz": FRAME.to_parquet(compression="gzip"),
    "a.jsonl": FRAME.to_json(orient="records", lines=True),
    "a.json.gz": gzip.compress(FRAME.to_json(orient="records").encode(), mtime=0),
    "newest_first.csv": FRAME.assign(step=[0, 0, 1, 1, 2]).iloc[[2, 4, 3, 1, 0]].to_csv(index=False),
    "dated.csv": FRAME.assign(timestamp=[f"2024-01-0{day}" for day in (1, 1, 2, 2, 3)]).iloc[[2, 4, 3, 1, 0]].to_csv(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_table_reads_alike_however_it_was_saved(saved, name):
    data = dataset(saved(VARIANTS[name], name))
    assert episodes_of(data) == EPISODES and data.returns == [4.5, 11]


def test_a_title_is_skipped_and_rows_keep_the_spreadsheets_numbers(saved):
    with pytest.warns(RunWarning, match="line 3 is the header"):
        assert episodes_of(dataset(saved(f"Orders of 2024\n\n{CLEAN}"))) == EPISODES
    with pytest.warns(RunWarning), pytest.raises(UserError, match="row 5: the cell of 'stock' is empty"):
        dataset(saved(f"Orders of 2024\n\n{CLEAN}".replace("20,", ",")))


def test_a_dataframe_and_other_names_of_columns():
    frame = FRAME.rename(columns={"episode": "shop", "action": "order"}).astype({"day": "category", "terminated": bool})
    assert episodes_of(dataset(frame, columns={"episode": "Shop", "action": "order"})) == EPISODES


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a,11,", "a,,", "row 4: the cell of 'stock' is empty"),
        ("Tue,buy", ",buy", "row 4: the cell of 'day' is empty"),
        ("buy,2,", "buy,,", "row 3: the cell of 'reward' is empty"),
        ("buy,2,0", "buy,2", "row 3: the cell of 'terminated' is empty"),
        ("Mon,buy", "Mon,", "row 3: the cell of 'action' is empty"),
        ("Wed", "tue.", "row 6: the cell of 'day', 'tue.', may be a spelling of 'Tue'"),
        ("sell", "Buy", "row 5: the cell of 'action', 'Buy', may be a spelling of 'buy'"),
        ("b,20", ",20", "row 3: the cell of 'episode' is empty"),
        ("Wed,hold", "Wed,", "row 6: the cell of 'reward', '5', has no action"),
        ("a,11,", "a,n/a,", "row 4: the cell of 'stock', 'n/a', is no finite number"),
        ("a,11,", "a,1l,", "row 4: the cell of 'stock', '1l', is no finite number"),
        ("a,11,", 'a,"1,100",', "row 4: the cell of 'stock', '1,100', is no finite number"),
        ("a,11,", "a,inf,", "row 4: the cell of 'stock', 'inf', is no finite"),
        ("buy,2,", "buy,$2,", r"row 3: the cell of 'reward', '\$2', is no finite number"),
        ("buy,2,", 'buy,"2,5",', "row 5: the cell of 'stock', '21.25'"),
        ("buy,2,0", "buy,2,maybe", "row 3: the cell of 'terminated', 'maybe', should be true or false"),
        ("buy,2,0", "buy,2,1", "row 3: the cell of 'terminated', '1', ends the episode, which has later rows"),
        ("buy,2,0", "buy,2,0,9", "Expected 6 fields in line 3, saw 7"),
        ("stock", "stocks", "names 'stock'. Did you mean 'stocks'"),
        ("action", "order", "Say which holds the action"),
        ("terminated\n", "reward\n", "two columns named 'reward'"),
    ],
)
def test_a_bad_cell_is_named_with_its_row(saved, old, new, message):
    with pytest.raises(UserError, match=message):
        dataset(saved(CLEAN.replace(old, new)))


@pytest.mark.parametrize("cells", [["10%", "5%"], ["2024-01-05", "2024-01-06"], ["$1,200", "$80"], ["3 kg", "4 kg"]])
def test_formatted_numbers_do_not_become_categories_unasked(cells):
    frame = pandas.DataFrame({"x": cells, "action": ["10%", "20%"], "reward": 0, "done": 1})
    with pytest.raises(UserError, match=r"row 0: the cell of 'x'.* Dataset\.column_kinds"):
        dataset(frame, ["x"])
    spec = dataset(frame, ["x"], column_kinds={"x": "category"}).table.spec
    assert list(spec.layout["columns"][0]["categories"]) == sorted(cells) and spec.action_names == ["10%", "20%"]


def test_a_dataframes_saved_copy_reads_the_same(saved):
    frame = FRAME.assign(size=pandas.Categorical([1, 2, 2, 1, 3]), band=pandas.cut(FRAME.stock, 2), on=FRAME.stock > 15)
    frame = frame.assign(mixed=[1, "2.5", 3.0, 4, 5], pair=[[1, 2]] * 5, usual=["none"] * 4 + ["rare"])
    observed = ["size", "band", "on", "mixed", "pair", "usual"]
    first = dataset(frame, observed)
    again = dataset(saved(first.table.frame.to_parquet(index=False), "copy.parquet"), observed)
    assert first.digests == again.digests and first.table.spec == again.table.spec
    assert "mixed, pair as number; size, band, on, usual as category" in str(first)


def test_what_the_policy_cannot_know_is_refused_as_an_observation():
    with pytest.raises(UserError, match="'reward', which is not known when the policy acts"):
        dataset(FRAME, ["stock", "Reward"])


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        # A row without an action closes an episode, and the flag or the outcome may be on it.
        ("x,action,reward,done\n1,0,1,1\n2,,,\n3,1,2,0\n4,,7,1", [([1, 2], [1], True), ([3, 4], [9], True)]),
        ("episode,x,action,reward,done\n0,1,0,1,0\n0,2,,,", [([1, 2], [1], False)]),
        ("x,action,reward,done,truncated\n1,0,1,0,0\n2,1,2,1,1", [([1, 2], [1], False)]),
        ("x,action,reward,terminated,truncated\n1,0,1,0,0\n2,1,2,1,1", [([1, 2, 2], [1, 2], True)]),
        # With the next observation, a cut loses nothing, and shuffled rows are not chained.
        ("x,next_x,action,reward,done\n1,2,0,1,0\n2,3,1,2,0", [([1, 2, 3], [1, 2], False)]),
        ("x,next_x,action,reward,done\n5,6,0,1,0\n1,,1,2,1", [([5, 6], [1], False), ([1, 1], [2], True)]),
    ],
)
def test_the_ways_in_which_logs_end_an_episode(saved, table, expected):
    found = episodes_of(dataset(saved(table), ["x"]))
    assert [([x for (x,) in seen], rewards, ended) for seen, _, rewards, ended in found] == expected


def test_a_table_without_endings_counts_as_cut_unless_that_would_lose_every_reward():
    with pytest.warns(RunWarning, match="no column terminated"):
        assert [episode[3] for episode in episodes_of(dataset(FRAME.drop(columns="terminated")))] == [False, False]
    with pytest.raises(UserError, match="the only one, could not be learned"):
        dataset(FRAME.drop(columns="terminated").assign(reward=[0, 0, 1, 0, 1]))
    with pytest.raises(UserError, match="none says where an episode ends"):
        dataset(FRAME.drop(columns=["terminated", "episode"]))


def test_no_episode_spans_two_files(saved):
    assert episodes_of(dataset([saved(CLEAN), saved(FRAME.to_parquet(), "b.parquet")])) == EPISODES * 2


@pytest.mark.parametrize("seed", range(5))
def test_interleaved_rows_and_arrays_reach_replay_as_their_episodes_would(tmp_path, seed):
    rng = np.random.default_rng(seed)
    episode = np.repeat(np.arange(8), rng.integers(2, 6, 8))
    is_last = np.diff(episode, append=8) > 0
    ends = is_last & (rng.random(len(episode)) < 0.5)
    seen = rng.integers(99, size=(len(episode), 2)).astype(float)
    columns = {"action": np.arange(len(episode)) % 3, "reward": rng.integers(9, size=len(episode)), "terminated": ends}
    frame = pandas.DataFrame({"episode": episode, "x": seen[:, 0], "y": seen[:, 1], **columns})
    interleaved = frame.iloc[np.argsort(frame.groupby("episode").cumcount(), kind="stable")]
    cuts = [{"timeouts": is_last & ~ends}, {"episode_terminals": is_last.astype(float)}][seed % 2]
    arrays = {"actions": columns["action"][:, None], "rewards": columns["reward"][:, None], "terminals": ends}
    np.savez(tmp_path / "a.npz", observations=seen, **arrays, **cuts)

    is_learned = ends | ~is_last
    for source, observed in ((interleaved, ["x", "y"]), (tmp_path / "a.npz", [])):
        dlm.load_gin_configs((), {"Dataset.observation_columns": observed, "MLP.hidden_sizes": (2,)})
        batch = all_transitions(source_of(dataset=source).agent)
        assert np.array_equal(batch.observations[:, 0], seen[is_learned])
        assert np.array_equal(batch.actions, columns["action"][is_learned])
        assert np.array_equal(batch.rewards, columns["reward"][is_learned])
        assert np.array_equal(batch.discounts == 0, ends[is_learned])
        assert np.array_equal(batch.next_observations[batch.discounts > 0, 0], seen[np.flatnonzero(~is_last) + 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"terminals": None}, "has no array terminals"),
        ({"rewards": [1.0]}, "each array needs a row for each step"),
        ({"rewards": [1.0, np.nan]}, r"rewards\[1\] should be finite"),
        ({"actions": [0.5, 1]}, r"actions\[0\] should be whole"),
        ({"terminals": [0, 2]}, r"terminals\[1\] should be 0 or 1"),
        ({"observations": np.array([{}, {}])}, "cannot be read: Object arrays cannot be loaded"),
    ],
)
def test_bad_arrays_are_named(tmp_path, changes, message):
    arrays = {"observations": [[0], [1]], "actions": [0, 1], "rewards": [0, 1], "terminals": [0, 1]} | changes
    np.savez(tmp_path / "a.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(UserError, match=message):
        Dataset(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("length", "settings", "horizon"), [(19, {}, 1), (20, {}, 3), (20, {"DQNAgent.update_horizon": 1}, 1)]
)
def test_long_episodes_learn_from_three_steps_by_default(length, settings, horizon):
    frame = pandas.DataFrame({"x": 0, "action": 0, "reward": 1, "done": np.arange(length) == length - 1})
    dlm.load_gin_configs((), {"Dataset.observation_columns": ["x"], "MLP.hidden_sizes": (2,), **settings})
    assert source_of(dataset=frame).agent.learner.horizon == horizon


def offers(count=600):
    """The best price depends on the customer's segment and on an amount in thousands."""
    rng = np.random.default_rng(0)
    frame = pandas.DataFrame({"spend": rng.uniform(0, 4e4, count), "segment": rng.choice(["new", "loyal"], count)})
    frame["action"] = rng.choice([4.5, 9.99, 150], count)
    frame["reward"] = frame.action == best_price(frame)
    return frame.assign(done=True)


def best_price(frame):
    return np.where(frame.segment == "new", 4.5, np.where(frame.spend > 2e4, 150, 9.99))


SMALL = {"Dataset.observation_columns": ["spend", "segment"], "MLP.hidden_sizes": (32,), "Adam.learning_rate": 0.01}
SMALL |= {"Runner.training_steps": 320, "Runner.num_iterations": 1}


def test_a_policy_takes_rows_by_their_columns_and_answers_with_the_tables_actions(tmp_path):
    dlm.train(tmp_path, "offline/cql.gin", SMALL | {"Runner.dataset": offers()})
    policy = dlm.load_policy(tmp_path, "best")
    new = pandas.DataFrame({"other": 0, "Segment": ["loyal", "loyal", "new"] * 30, "spend": [35e3, 5e3, 35e3] * 30})
    assert policy.act_batch(new).tolist() == [150, 9.99, 4.5] * 30 and policy.actions == [4.5, 9.99, 150]
    assert policy.act(new.iloc[0]) == policy.act({"spend": 35000, "segment": "loyal"}) == policy.act([35e3, "loyal"])
    for row, message in [
        ({"spend": 1.0}, "has no column 'segment'"),
        ({"spend": None, "segment": "new"}, "'spend' should hold a number, and holds None"),
        ({"spend": 1, "segment": "gone"}, r"should hold a category of the logs, \['loyal', 'new'\], and holds 'gone'"),
    ]:
        with pytest.raises(UserError, match=f"Row 1: .*{message}"):
            policy.act_batch([new.iloc[0], row])
    assert rows(tmp_path)[0]["eval_estimated_return"] == pytest.approx(1, abs=0.15)


@pytest.mark.full
def test_a_run_on_a_dataframe_continues_and_is_evaluated_without_it(tmp_path):
    for name, iterations in (("whole", 2), ("cut", 1), ("again", 1), ("again", 2)):
        settings = {"Runner.dataset": offers().astype({"spend": object}), "Runner.num_iterations": iterations}
        dlm.train(tmp_path / name, "offline/cql.gin", SMALL | settings)
    assert cli("train", f"--base_dir={tmp_path}/cut", "--gin_bindings=Runner.num_iterations = 2").returncode == 0
    for name in ("cut", "again"):
        assert rows(tmp_path / name)[1]["loss"] == rows(tmp_path / "whole")[1]["loss"]
    assert dlm.evaluate(tmp_path / "cut")["estimated_return"] == rows(tmp_path / "whole")[1]["eval_estimated_return"]
    with pytest.raises(UserError, match="made with another data set"):
        dlm.train(tmp_path / "cut", (), {"Runner.dataset": offers().assign(spend=1)})


@pytest.mark.full
def test_a_run_on_a_file_continues_exactly(tmp_path):
    offers().to_csv(tmp_path / "offers.csv")
    for name, iterations in (("whole", 2), ("cut", 1), ("cut", 2)):
        settings = {"Runner.dataset": tmp_path / "offers.csv", "Runner.num_iterations": iterations}
        dlm.train(tmp_path / name, "offline/implicit.gin", SMALL | settings)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.full
def test_a_column_of_text_is_read_by_a_pretrained_model(tmp_path):
    rng = np.random.default_rng(0)
    topics = {
        "billing": ["I was charged twice for", "the invoice is wrong for", "please refund my payment for"],
        "repair": ["the screen is broken on", "it will not turn on, this is", "smoke is coming out of"],
    }
    wanted = rng.choice(list(topics), 400)
    notes = [f"{rng.choice(topics[topic])} order {rng.integers(20)}" for topic in wanted]
    frame = pandas.DataFrame({"note": notes, "age": rng.normal(size=400), "action": rng.choice(list(topics), 400)})
    frame = frame.assign(reward=frame.action == wanted, done=1)
    settings = {"Runner.dataset": frame, "Dataset.observation_columns": ["note", "age"], "Runner.num_iterations": 1}
    dlm.train(tmp_path, "offline/cql.gin", settings)
    unseen = [{"note": note, "age": 0} for note in ("you billed my card too much", "the device has stopped working")]
    assert dlm.load_policy(tmp_path).act_batch(unseen).tolist() == ["billing", "repair"]


class Offers(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.choice([0.0, 1.0])
        return [self.x], {}

    def step(self, action):
        return [0], float(action == 3 * self.x), True, False, {}


@pytest.mark.full
def test_an_environment_plays_a_tables_policy_if_it_takes_the_tables_actions(tmp_path):
    frame = pandas.DataFrame({"x": [0, 0, 1, 1] * 20, "action": [0, 3] * 40, "reward": [1, 0, 0, 1] * 20, "done": 1})
    dlm.load_gin_configs("offline/cql.gin", SMALL | {"Dataset.observation_columns": ["x"]})
    with pytest.warns(RunWarning, match="exact copies"):
        dlm.Runner(tmp_path / "a", create_environment_fn=Offers, dataset=frame).run_experiment()
    assert rows(tmp_path / "a")[0]["eval_return"] == 1 and "logged_return" not in rows(tmp_path / "a")[0]
    with pytest.raises(UserError, match="action 150 is not in the action space"):
        dlm.Runner(tmp_path / "b", create_environment_fn=Offers, dataset=frame * [1, 50, 1, 1]).run_experiment()
