import numpy as np
import pytest
from helpers import live_slots

from dopamine_lm.errors import UserError
from dopamine_lm.replay import chunks, stores
from dopamine_lm.replay.buffer import Replay
from dopamine_lm.replay.samplers import PrioritizedSampler, UniformSampler
from dopamine_lm.replay.sum_tree import SumTree
from dopamine_lm.runs.files import pack, unpack
from dopamine_lm.text import cache as texts
from dopamine_lm.text.stores import TextStore
from dopamine_lm.utils import machine_memory as memory


def make_replay(capacity=100, stack_size=1, horizon=1, sampler=None, blank=None, store=None):
    store = store or stores.array_store(np.zeros(1, np.float32) if blank is None else blank)
    sizes = {"capacity": capacity, "num_actions": 3, "stack_size": stack_size, "window_length": horizon}
    return Replay(store, sampler or UniformSampler(), **sizes)


def all_transitions(replay):
    return replay.transitions(live_slots(replay), replay.window_length, gamma=0.5)


def play(replay, first_observation, rewards, terminal):
    replay.begin_episode(0, [first_observation], None)
    for step, reward in enumerate(rewards, start=1):
        last = step == len(rewards)
        replay.add(0, 0, reward, [first_observation + step], None, terminal and last, last)


def test_the_next_observation_is_the_true_one_at_a_cut_and_after_wrapping():
    replay = make_replay(capacity=7)
    rng = np.random.default_rng(0)
    for episode in range(14):
        play(replay, 100 * episode, [0, 0, 0], terminal=False)
        batch = replay.transitions(replay.sample(1, 64, rng)[0], 1, 0.5)
        assert (batch.next_observations == batch.observations + 1).all()


@pytest.mark.parametrize("horizon", [1, 3])
def test_short_episodes_give_one_transition_a_step(horizon):
    replay = make_replay(stack_size=4, horizon=horizon)
    for length in (1, 2, 8):
        play(replay, 100 * length, [0] * (length - 1) + [length], terminal=True)
    batch = all_transitions(replay)
    newest_frames = batch.observations[:, -1, 0].tolist()
    assert newest_frames == [100, 200, 201, *range(800, 808)]
    assert [batch.rewards[newest_frames.index(frame)] for frame in (100, 201, 807)] == [1, 2, 8]
    assert batch.observations[2, :, 0].tolist() == [0, 0, 200, 201]


@pytest.mark.parametrize(("terminal", "discounts"), [(False, [0.125, 0.25, 0.5]), (True, [0, 0, 0])])
def test_n_step_returns_at_an_episodes_end(terminal, discounts):
    replay = make_replay(horizon=3)
    play(replay, 0, [1, 2, 3], terminal)
    batch = all_transitions(replay)
    assert batch.rewards.tolist() == [2.75, 3.5, 3]
    assert batch.discounts.tolist() == discounts


def restored_copy(replay, saved_chunks, empty):
    live = chunks.live_chunks(replay, saved_chunks)
    for name in saved_chunks.keys() - live.keys():
        del saved_chunks[name]
    saved_chunks.update({name: pack(rows()) for name, rows in live.items() if name not in saved_chunks})
    chunks.restore_chunks(empty, {name: lambda name=name: unpack(saved_chunks[name]) for name in live})
    empty.restore(unpack(pack(replay.state())))
    return empty


@pytest.mark.parametrize("seed", range(30))
def test_replay_agrees_with_a_naive_model_through_saves(seed):
    rng = np.random.default_rng(seed)
    lanes, stack, horizon = (int(size) for size in rng.integers(1, 5, 3))
    capacity = 2 * lanes * (stack + horizon) + int(rng.integers(40))
    sampler = (UniformSampler, PrioritizedSampler)[seed % 2]

    def empty():
        return make_replay(capacity, stack, horizon, sampler=sampler())

    def mask_of(frame):
        return np.arange(3) != frame % 3

    def begin(lane):
        frame = next(frames)
        episodes[lane] = {"frames": [0] * (stack - 1) + [frame], "steps": []}
        replay.begin_episode(lane, [frame], mask_of(frame))

    replay = empty()
    saved_chunks = {}
    frames = iter(range(1, 10**6))
    episodes = {}
    source = {}
    for lane in range(lanes):
        begin(lane)
    for _ in range(120):
        for lane, episode in list(episodes.items()):
            action = int(rng.integers(3))
            reward = float(rng.integers(8))
            frame = next(frames)
            terminal, last = rng.random(2) < 0.15  # terminal alone is a lost life
            source[episode["frames"][-1]] = (episode, len(episode["steps"]))
            episode["steps"].append((action, reward, terminal))
            episode["frames"].append(frame)
            replay.add(lane, action, reward, [frame], mask_of(frame), terminal, last)
            if last:
                begin(lane)
        if rng.random() < 0.1:
            before = replay.live_rows("windows")
            replay = restored_copy(replay, saved_chunks, empty())
            assert replay.live_rows("windows") == before
        if not len(replay):
            continue
        slots, _ = replay.sample(1, 16, rng)
        replay.update_priorities(slots, rng.random(slots.shape))
        n = int(rng.integers(horizon)) + 1  # it may differ from one sample to the next
        batch = replay.transitions(slots[0], n, 0.5)
        window = replay.windows(slots[0], n)
        for row, sample in enumerate(zip(*batch[:-1], strict=True)):
            state, mask, action, reward, discount, next_state, next_mask = sample
            episode, start = source[state[-1, 0]]
            steps = episode["steps"][start : start + n]
            steps = steps[: next((i + 1 for i, step in enumerate(steps) if step[2]), None)]
            real = window.valid[:, row]
            frames_seen = episode["frames"][start + stack - 1 :][: len(steps) + 1]
            assert list(zip(*(column[real, row] for column in window[2:5]), strict=True)) == steps
            assert window.observations[:, row, -1, 0].tolist() == (frames_seen + frames_seen[-1:] * n)[: n + 1]
            assert not window.rewards[~real, row].any() and (window.action_masks[-1, row] == next_mask).all()
            assert state[:, 0].tolist() == episode["frames"][start : start + stack]
            assert next_state[:, 0].tolist() == episode["frames"][start + len(steps) :][:stack]
            assert (action, reward) == (steps[0][0], sum(0.5**i * step[1] for i, step in enumerate(steps)))
            assert discount == (0 if steps[-1][2] else 0.5 ** len(steps))
            assert (mask == mask_of(state[-1, 0])).all() and (next_mask == mask_of(next_state[-1, 0])).all()
    assert len(replay) >= (capacity - 2 * lanes * (stack + horizon)) // 2


def test_frames_are_compressed_and_stored_once():
    blank = np.zeros((84, 84), np.uint8)
    replay = make_replay(stack_size=4, blank=blank)
    replay.begin_episode(0, blank + 1, None)
    for shade in range(2, 11):
        replay.add(0, 0, 0.0, blank + shade, None, False, False)
    stored = replay.export_rows("steps", replay.live_rows("steps"))
    assert len(stored["lengths"]) == 10 and stored["lengths"].sum() < blank.nbytes
    restored = restored_copy(replay, {}, make_replay(stack_size=4, blank=blank))
    assert all_transitions(restored).next_observations[[0, -1], :, 40, 40].tolist() == [[0, 0, 1, 2], [7, 8, 9, 10]]


def test_a_draw_at_either_end_finds_a_slot_with_priority():
    tree = SumTree(5)
    tree.set(np.array([1, 2, 3]), np.array([1e-12, 1e-12, 1e12]))
    assert tree.find(np.array([0.0, tree.total])).tolist() == [1, 3]


def test_the_tree_agrees_with_a_running_sum():
    rng = np.random.default_rng(0)
    tree = SumTree(40_000)
    priorities = rng.integers(0, 3, 40_000).astype(float)
    tree.set(np.arange(40_000), priorities)
    masses = rng.random(500) * tree.total
    assert (tree.find(masses) == np.searchsorted(priorities.cumsum(), masses, side="right")).all()


def test_weights_stay_finite_when_one_transition_has_nearly_all_priority():
    replay = make_replay(capacity=5, sampler=PrioritizedSampler())
    play(replay, 0, [0] * 12, terminal=False)
    rng = np.random.default_rng(0)
    live = np.array(replay.live_rows("windows")) % 5
    replay.sample(1, 4, rng)
    replay.update_priorities(live, np.array([0] * (len(live) - 1) + [1e30]))
    slots, weights = replay.sample(3, 32, rng)
    assert (slots == live[-1]).all() and (weights == 1).all()


def test_priorities_and_weights_follow_dopamine():
    sampler = PrioritizedSampler()
    rng = np.random.default_rng(0)
    sampler.allocate(10)
    sampler.sample(range(2), (1, 2), rng)
    sampler.update(np.array([0, 1]), np.array([1.0, 16.0]))
    slots, weights = sampler.sample(range(3), (1, 9), rng)  # priorities 1 and 4, and the largest for the new one
    assert slots[0].tolist() == [0, 1, 1, 1, 1, 2, 2, 2, 2]
    assert weights[0] == pytest.approx([1] + [0.5] * 8)


def test_only_texts_that_replay_no_longer_holds_are_evicted(monkeypatch):
    monkeypatch.setattr(texts, "RECENT_TEXTS", 2)
    encoded = []
    cache = texts.TextCache(lambda text: (encoded.append(text) or np.ones(2), False))
    replay = make_replay(capacity=10, store=TextStore(cache))
    replay.begin_episode(0, cache["0"], None)
    for step in range(1, 30):
        replay.add(0, 0, 0.0, cache[str(step)], None, False, False)
    encoded.clear()
    for step in range(19, 30):
        cache[str(step)]
    assert encoded == ["19"]


def test_a_replay_that_cannot_hold_the_open_episodes_is_refused():
    with pytest.raises(UserError, match="replay_capacity is 9, too small"):
        make_replay(capacity=9, stack_size=4).begin_episode(0, [0], None)


def test_frames_that_do_not_compress_are_refused_at_the_first_one(monkeypatch):
    monkeypatch.setattr(memory, "machine_bytes", lambda: 10**8)
    replay = make_replay(capacity=100_000, blank=np.zeros((84, 84), np.uint8))
    with pytest.raises(UserError, match=r"about 0\.7 GB.*DQNAgent\.replay_capacity"):
        replay.begin_episode(0, np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8), None)
