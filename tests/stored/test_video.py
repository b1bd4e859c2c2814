import json
import resource

import imageio_ffmpeg
import numpy as np
import pytest
from helpers import CARTPOLE, SHORT, slow, train
from PIL import Image

from dopamine_lm.cli import main
from dopamine_lm.envs.atari import AtariGame, AtariSettings, InColour

NO_UPDATES = {"DQNAgent.min_replay_history": 140, "Runner.num_iterations": 1, "Runner.evaluation_episodes": 0}
PANEL = 320


def evaluate(run, capsys, *arguments):
    assert main(["evaluate", f"--base_dir={run}", "--episodes=3", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "settings", [CARTPOLE, slow({**SHORT, "create_environment.name": "Breakout"})], ids=["cartpole", "atari"]
)
def test_the_film_is_the_first_episode_and_changes_no_result(tmp_path, capsys, settings):
    train(tmp_path / "run", settings | NO_UPDATES | {"DQNAgent.epsilon_eval": 0.9})
    result = evaluate(tmp_path / "run", capsys, f"--video={tmp_path}/new/-a b.MP4")
    assert result == evaluate(tmp_path / "run", capsys, f"--video={tmp_path}/new/a.gif")
    assert result == evaluate(tmp_path / "run", capsys)
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["-a b.MP4", "a.gif"]
    about, *frames = imageio_ffmpeg.read_frames(str(tmp_path / "new/-a b.MP4"))
    assert len(frames) == Image.open(tmp_path / "new/a.gif").n_frames == result["lengths"][0] + 1
    first, later = (np.frombuffer(frames[n], np.uint8).reshape(480, -1, 3).astype(int) for n in (0, -2))
    assert np.abs(first - later)[:, :-PANEL].max() > 50 and about["size"][0] > PANEL
    is_orange = np.abs(later[50:370, -PANEL:] - (0xD5, 0x5E, 0)).max(axis=2) < 60
    assert is_orange.any()  # the action taken


@pytest.mark.full
def test_a_film_that_the_disk_cuts_short_is_named_and_not_kept(tmp_path, capsys):
    train(tmp_path / "run", CARTPOLE | NO_UPDATES | {"DQNAgent.jit_compile": False})  # XLA's cache would hit the limit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        status = main(["evaluate", f"--base_dir={tmp_path}/run", f"--video={tmp_path}/films/a.mp4"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "a.mp4 cannot be written" in capsys.readouterr().err
    assert not list((tmp_path / "films").iterdir())


def test_the_colour_screen_shows_the_game_that_the_agent_plays():
    env = InColour(AtariGame("breakout", AtariSettings()))
    rng = np.random.default_rng(0)
    env.reset(seed=5)
    assert env.action_names == ["NOOP", "FIRE", "RIGHT", "LEFT"]
    places = []
    for action in rng.integers(2, 4, 60):
        grey = env.step(action)[0]
        colour = env.render()
        # The paddle's middle, between the walls, in pixels of the whole screen.
        places.append((np.flatnonzero(grey[76, 5:79]).mean() + 5.5) * 160 / 84)
        assert np.flatnonzero(colour[190, 9:151, 0]).mean() + 9.5 == pytest.approx(places[-1], abs=2)
    assert np.ptp(places) > 30


def test_what_cannot_be_filmed_is_named(tmp_path, capsys):
    train(tmp_path / "toy", SHORT | NO_UPDATES | {"create_environment.name": "toy/Endless-v0"})
    for name, message in (("a.mp4", "cannot film toy/Endless-v0"), ("a.avi", "must end in .mp4 or .gif")):
        assert main(["evaluate", f"--base_dir={tmp_path}/toy", f"--video={tmp_path}/{name}"]) == 1
        assert message in capsys.readouterr().err and not (tmp_path / name).exists()
