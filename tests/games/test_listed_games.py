"""The built-in games, by their rules."""

import itertools
import shutil
import sys

import chess
import gymnasium
import numpy as np
import pytest

import dopamine_lm as dlm
from dopamine_lm.errors import UserError
from dopamine_lm.games import twenty_questions, wordle


def make(name, **kwargs):
    return dlm.create_environment(f"dopamine_lm/{name}-v0", kwargs)


def play(env, seed, actions):
    env.reset(seed=seed)
    return [env.step(action) for action in actions]


def random_episode(env, seed):
    rng = np.random.default_rng(seed)
    observation, info = env.reset(seed=seed)
    steps = [(observation, 0.0, info)]
    over = False
    while not over:
        observation, reward, terminated, truncated, info = env.step(str(rng.choice(sorted(info["valid_actions"]))))
        steps.append((observation, reward, info))
        over = terminated or truncated
    return steps


@pytest.mark.parametrize("name", ["TextNav", "TextNavPartial", "Wordle", "ChessEndgame", "TwentyQuestions"])
def test_a_seed_determines_a_game_and_only_listed_actions_are_taken(name):
    with make(name) as used, make(name) as new:
        episodes = [random_episode(used, seed) for seed in range(3)]
        assert episodes[2] == random_episode(new, 2) != episodes[1]
        new.reset()
        with pytest.raises(ValueError, match="is not among"):
            new.step("fly")


def test_the_walls_only_maze_tells_no_place():
    env = make("MazeWallsOnly")
    assert env.reset(seed=0)[0] == "Walls: up, down, left."
    steps = play(env, 0, [3, 3, 1, 1, 1, 1, 3, 3, 3, 1, 1, 1])
    assert [step[1] for step in steps] == [-1] * 11 + [0] and steps[-1][2]


LIVING_ROOM = 6
TO_THE_FRIDGE = ["take stale food from table", "go west", "go west", "open fridge", "insert stale food into fridge"]


def test_text_nav_pays_for_the_stale_food_in_the_closed_fridge():
    env = make("TextNav")
    steps = play(env, LIVING_ROOM, [*TO_THE_FRIDGE, "close fridge"])
    assert [step[1:3] for step in steps] == [(0, False)] * 5 + [(1, True)]
    assert "You are in the dining room. You carry stale food." in steps[1][0]
    assert steps[2][4]["valid_actions"] == [
        *("drop stale food", "eat stale food", "go east", "go north", "go west", "open fridge")
    ]
    fresh = [action.replace("stale", "fresh") for action in TO_THE_FRIDGE]
    assert play(env, LIVING_ROOM, [*fresh, "close fridge"])[-1][1:3] == (0, False)
    assert play(env, LIVING_ROOM, [TO_THE_FRIDGE[0], "eat stale food"])[-1][1:3] == (0, True)
    assert len({env.reset(seed=seed)[0] for seed in range(8)}) == 8


def test_partial_text_nav_tells_neither_room_nor_inventory():
    steps = play(make("TextNavPartial"), LIVING_ROOM, TO_THE_FRIDGE[:2])
    assert steps[1][0] == "There is a table. It holds coffee cup, plate. Exits: east, west."


def test_wordle(tmp_path):
    assert wordle.feedback("geese", "stare") == "-eesE"
    (tmp_path / "words").write_text("crane\nstare\n")
    env = make("Wordle", words=tmp_path / "words")
    firsts = {play(env, seed, ["crane"])[0][:3]: seed for seed in range(9)}
    assert set(firsts) == {("crane CRANE", 0, True), ("crane -rA-E", -1, False)}
    seed = firsts["crane -rA-E", -1, False]
    assert play(env, seed, ["crane", "stare"])[-1][:3] == ("stare STARE", 0, True)
    assert [step[1:3] for step in play(env, seed, ["crane"] * 6)] == [(-1, False)] * 5 + [(-1, True)]
    words = make("Wordle").reset()[1]["valid_actions"]
    assert len(words) > 1000 and {len(word) for word in words} == {5}


def test_a_word_list_as_people_save_it(tmp_path):
    (tmp_path / "words").write_bytes("\ufeffStare \r\n\r\nCRANE\r\nstare\r\ne\u0301cole".encode())
    assert make("Wordle", words=tmp_path / "words").reset()[1]["valid_actions"] == ["crane", "stare", "école"]


def test_a_table_of_objects_may_have_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Animals,\n\nobject,Big?\ncat,no\nwhale,yes\n")
    with pytest.warns(UserWarning, match="line 3 is the header"):
        assert "Big?" in make("TwentyQuestions", table=tmp_path / "a.csv").reset(seed=0)[1]["valid_actions"]


@pytest.mark.parametrize(
    ("name", "argument", "content", "message"),
    [
        ("Wordle", "words", b"crane\n\nsix\n", "line 3: 'six' is not one word of five letters"),
        ("Wordle", "words", b"\n", "is empty"),
        ("Wordle", "words", "ありがとう".encode(), "needs a capital"),
        ("Wordle", "words", "crane".encode("utf-16"), "is not UTF-8"),
        ("Wordle", "words", None, "cannot be read"),
        ("TwentyQuestions", "table", b"object,Big?\n", "a row for each object"),
        ("TwentyQuestions", "table", b"object,Big?\ncat,maybe\n", "line 2: the answer to 'Big.' is 'maybe'"),
        ("TwentyQuestions", "table", b"object,Big?\ncat,no\n\ncat,yes\n", "line 4: .*'cat', is empty or repeated"),
        ("TwentyQuestions", "table", b"object,Big?,Red?\ncat,no\n", "line 2: the answer to 'Red.' is ''"),
        ("TwentyQuestions", "table", b"object,Big?,Big?\ncat,no,no\n", "line 1: .*a column twice"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, argument, content, message):
    if content:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(UserError, match=message):
        make(name, **{argument: tmp_path / "file"})


@pytest.mark.parametrize("delimiter", ",;\t")
def test_twenty_questions(tmp_path, delimiter):
    content = '\ufeffThing|"Is it big, or not?"|\r\n\r\ncat| NO|\r\noak|True\r\n|\r\n'
    (tmp_path / "table").write_bytes(content.replace("|", delimiter).encode())
    env = make("TwentyQuestions", table=tmp_path / "table")
    question = "Is it big, or not?"
    assert [step[:3] for step in play(env, 1, [question, "Is it the cat?", "Is it the oak?"])] == [
        (f"{question} Yes.", -1, False),
        ("Is it the cat? No.", -1, False),
        ("Is it the oak? Yes.", 0, True),
    ]
    assert [step[2] for step in play(env, 0, [question] * 20)] == [False] * 19 + [True]
    ours = twenty_questions.read_answers(twenty_questions.OUR_TABLE)
    assert len({tuple(answers.values()) for answers in ours.values()}) == len(ours) == 48


@pytest.mark.parametrize(
    ("fen", "move", "reward"),
    [("k7/8/1K6/8/8/8/8/7Q w", "Qh8", 1), ("k7/8/1K6/8/8/8/7Q/8 w", "Qc7", 0), ("k7/8/8/8/8/8/8/1Q5K w", "Qb7", 0)],
    ids=["mate", "stalemate", "the queen is taken"],
)
def test_how_an_endgame_ends(fen, move, reward):
    with make("ChessEndgame", opponent="random") as env:
        env.reset(seed=0)
        env.unwrapped._board = chess.Board(fen)
        assert env.step(move)[1:3] == (reward, True)


def test_endgames_start_legal_and_no_action_betrays_a_mate():
    with make("ChessEndgame", opponent="random") as env:
        starts = [env.reset(seed=seed) for seed in range(200)]
    boards = [chess.Board(fen) for fen, _ in starts]
    assert all(board.is_valid() and board.turn == chess.WHITE for board in boards)
    assert {"".join(sorted(map(str, board.piece_map().values()))) for board in boards} == {"KQk", "KRk", "KQRk", "KRRk"}
    assert not {"+", "#"} & set("".join(itertools.chain(*(info["valid_actions"] for _, info in starts))))


@pytest.mark.full
def test_stockfish_repeats_itself_and_defends_better_than_chance():
    with make("ChessEndgame", pieces="R", opponent="stockfish") as env:
        episodes = [random_episode(env, seed) for seed in range(30)]
        assert episodes[3] == random_episode(env, 3) and episodes[3][0][2]["against_stockfish"]
    with make("ChessEndgame", pieces="R", opponent="random") as env:
        assert sum(map(len, episodes)) < sum(len(random_episode(env, seed)) for seed in range(30))


def test_what_is_not_installed_is_named(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *arguments, **options: None)
    with pytest.raises(UserError, match="No program named stockfish"):
        make("ChessEndgame", opponent="stockfish")
    monkeypatch.setitem(sys.modules, "textworld", None)
    with pytest.raises(UserError, match=r"pip install '\.\[textworld\]'"):
        gymnasium.make("dopamine_lm/TextWorld-v0", challenge="tw-simple")
