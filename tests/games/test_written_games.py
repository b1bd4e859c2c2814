"""The games that take written actions, and their scripted partners and players."""

import itertools
import random
import re
import shutil

import chess
import gymnasium
import numpy as np
import pytest
from helpers import slow

import dopamine_lm  # noqa: F401
from dopamine_lm.errors import RunWarning, UserError
from dopamine_lm.games.car_buyer import Buyer, prices
from dopamine_lm.games.guess_my_city import Cities
from dopamine_lm.games.twenty_questions import OUR_TABLE
from dopamine_lm.games.written_twenty_questions import Objects

RANDOM = {"opponent": "random"}
JUNK = ["", " \n", "\x00", "\ud800", "--", "0000", "{0}%s", "[" * 9999, "9" * 9999, "$1," * 9999, "[%s]" % ("7" * 9999)]


def make(name, **kwargs):
    return gymnasium.make(f"dopamine_lm/{name}-v0", **kwargs)


def play(env, seed, choose=lambda game: game.scripted_action()):
    steps = [(env.reset(seed=seed)[0], 0, False, False, {})]
    while not any(steps[-1][2:4]):
        steps.append(env.step(choose(env.unwrapped)))
    return steps


def after(name, seed, *actions, **kwargs):
    env = make(name, **kwargs)
    env.reset(seed=seed)
    return [env.step(action) for action in actions][-1]


@pytest.mark.parametrize(
    ("name", "kwargs", "reward"),
    [
        ("WrittenMaze", {}, -4),
        ("WrittenTextNav", {}, 0),
        ("WrittenWordle", {}, -1),
        ("WrittenChess", RANDOM, -1),
        ("WrittenChessEndgame", RANDOM, -1),
        ("WrittenTwentyQuestions", {}, -1),
        ("GuessMyCity", {}, -1),
        ("CarDealer", {}, 0),
    ],
)
def test_malformed_text_is_an_illegal_move_and_a_seed_repeats_an_episode(name, kwargs, reward):
    env = make(name, **kwargs)
    for text in JUNK:
        env.reset(seed=0)
        observation, *outcome, info = env.step(text)
        assert isinstance(observation, str) and outcome == [reward, False, False] and "valid_actions" not in info
    assert len(play(env, 0, lambda game: "")) <= 401
    episodes = [play(env, seed, lambda game: game.random_action()) for seed in (1, 2, 1)]
    assert episodes[0] == episodes[2] != episodes[1]


@pytest.mark.parametrize(
    ("name", "episodes", "lowest", "highest"),
    [
        ("WrittenMaze", 25, -6.84, -6.84),
        ("WrittenTextNavPartial", 8, 1, 1),
        ("WrittenWordle", 50, -3.5, -2),
        ("WrittenTwentyQuestions", 48, -12, -5),
        ("GuessMyCity", 30, -4, -1),
        ("CarDealer", 100, 0.5, 1),
        slow("WrittenChessEndgame", 4, 0.5, 1),
        slow("WrittenChess", 2, 1, 1),
    ],
)
def test_the_scripted_players_do_well(name, episodes, lowest, highest):
    with make(name) as env:
        played = [play(env, seed) for seed in range(episodes)]
        assert played[1] == play(env, 1)
    assert lowest <= round(np.mean([sum(step[1] for step in steps) for steps in played]), 2) <= highest


def test_moves_are_read_in_their_usual_spellings():
    for text in ("right", "Move right.", " go RIGHT\n"):
        assert "row 1, column 2" in after("WrittenMaze", 0, text)[0]
    assert after("WrittenMaze", 0, "right or left")[1] == -4
    taken = ("Pick up the stale food.", "walk west", "go west", "open the fridge")
    assert after("WrittenTextNav", 6, *taken, "put the stale food in the fridge", "shut fridge")[1:3] == (1, True)
    assert after("WrittenTextNav", 6, *taken, "put stale food on table")[0].startswith("You cannot")
    assert after("WrittenWordle", 0, "H o u s e")[0].startswith("house ")
    assert after("WrittenWordle", 0, "house", *["zzzzz"] * 5)[1:3] == (-1, True)
    assert "4P3" in after("WrittenChess", 0, "e 4\n", **RANDOM)[0]


def test_chess_gives_one_for_a_win_and_takes_one_for_a_loss(monkeypatch):
    env = make("WrittenChess", **RANDOM)
    env.reset(seed=0)
    env.unwrapped._board = chess.Board("k7/8/1K6/8/8/8/8/7R w - - 0 1")
    assert env.step("Rh8#")[1:] == (1, True, False, {"won": True})
    env.reset(seed=0)
    replies = iter(map(chess.Move.from_uci, ("e7e5", "d8h4")))
    monkeypatch.setattr(env.unwrapped, "_reply", replies.__next__)
    assert [env.step(move)[1:3] for move in ("f3", "g4")] == [(0, False), (-1, True)]
    monkeypatch.setattr(shutil, "which", lambda *given, **options: None)
    with pytest.raises(UserError, match="No program named stockfish"):
        make("WrittenChess")


@pytest.mark.parametrize(
    ("secret", "question", "answer"),
    [
        ("eagle", "can it fly", "Yes."),
        ("dog", "Can it fly?", "No."),
        ("apple", "Can you eat it?", "Yes."),
        ("car", "Is the object man-made?", "Yes."),
        ("elephant", "Is it large?", "Yes."),
        ("oak", "Is it a kind of plant?", "Yes."),
        ("shark", "Does it live in water?", "Yes."),
        ("dog", "Is it a cat?", "No."),
        ("dog", "Does it move?", "I do not know."),
        ("elephant", "Is it a person?", "I do not know."),
        ("knife", "Is it made of metal?", "I do not know."),
        ("dog", "Is it not an animal?", "I do not know."),
    ],
)
def test_the_scripted_partner_answers_free_wording_or_says_that_it_cannot(secret, question, answer):
    assert Objects(OUR_TABLE).answer(secret, question) == answer


def test_only_a_single_guess_wins():
    guesses = ("I think it's a CAT!", "Is it bigger than a cat?", "cat dog cow")
    assert [after("WrittenTwentyQuestions", 0, text)[1:3] for text in guesses] == [(0, True), (-1, False), (-1, False)]
    assert [after("GuessMyCity", 0, text)[1] for text in ("Is it Tokyo, Japan?", "Tokyo or Osaka?")] == [0, -1]
    cities = Cities()
    assert len(set(cities.secrets)) == 100 and cities.is_guess("São Paulo?", "Sao Paulo")
    asked = ("Are you in Europe?", "Do you speak Spanish?", "Tell me: does it get cold there?", "Which country?")
    assert [cities.answer("Lima", each) for each in asked] == ["No.", "Yes.", "It is dry.", "It is in South America."]
    for city in cities.secrets:
        assert not any(city in cities.answer(city, question) for question in cities.questions)


def test_a_partner_gets_its_secret_and_the_conversation():
    seen = []
    step = after("GuessMyCity", 0, "Hello?", "Is it big?", partner=lambda messages: seen.append(messages) or " Yes ")
    assert step[:2] == ("Yes", -1) and "Tokyo, Japan" in seen[-1][0]["content"]
    assert [each["role"] for each in seen[-1]] == ["system", "user", "assistant", "user"]
    with pytest.raises(RuntimeError, match="should return a string, and returned None"):
        after("GuessMyCity", 0, "Hello?", partner=lambda messages: None)


def test_car_dealers_rewards_on_paper():
    env = make("CarDealer")
    env.reset(seed=0)
    budget = env.unwrapped._buyer.budget
    for decision, reward in (
        ("Accept MSRP=$40,000 Buy Price=$35,000", 35_000 / ((budget + 40_000) / 2)),
        ("Reject MSRP=$40,000", -(budget - 40_000) / 40_000),
        ("Accept MSRP=$40,000", 0),
        ("Reject", 0),
    ):
        step = after("CarDealer", 0, "Hello", partner=lambda _, said=decision: f"Well. Output: Decision={said}")
        assert step[:3] == ("Well.", pytest.approx(reward), True)
    sale = "Output: Decision=Accept MSRP=$40,000 Buy Price=$35,000"
    assert after("CarDealer", 0, "Hello", partner=lambda _: sale, reward="price")[1] == 35
    assert after("CarDealer", 0, *[sale] * 25, partner=lambda _: "Hm.")[1:3] == (0, True)


def test_the_scripted_buyer_pays_more_for_the_car_that_it_wants():
    assert prices("A 2021 Audi Q5, 30,000 miles, 4 doors: $41,500.00, or 39k, or 38000.") == [41_500, 39_000, 38_000]

    def reply(*lines):
        buyer = Buyer("angry", 50_000, "Audi", "SUV", ("sunroof",))
        return buyer.reply([{"role": "user", "content": line} for line in lines])

    assert reply("What can you spend?") == "About $50,000." and "Audi SUV with sunroof" in reply("Hi!")
    assert reply("An audi suv with a sunroof, $60,000", "54k?").endswith("Accept MSRP=$60,000 Buy Price=$54,000")
    assert reply("A Ford, $54,000").startswith("That is too much.")
    assert reply("$90,000", "$80,000", "$70,000").endswith("Reject MSRP=$90,000")


@pytest.mark.full
@pytest.mark.parametrize("game", ["GuessTheNumber", "Bandit", "FrozenLake", "TowerOfHanoi", "Mastermind"])
def test_textarenas_lanes_share_no_randomness_and_survive_any_text(game):
    moves = ["[7]", "[red]", "[down]", "[A C]", "[1 2 3 4]"]
    move = moves[["GuessTheNumber", "Bandit", "FrozenLake", "TowerOfHanoi", "Mastermind"].index(game)]
    env, neighbour = (make("TextArena", game=f"{game}-v0") for _ in range(2))
    alone = play(env, 3, lambda _: move)
    outer_state = random.getstate()
    assert "invalid" not in alone[1][0] and alone[0][0] not in alone[1][0]
    assert play(env, 3, lambda _: (play(neighbour, 4, lambda _: move), move)[1]) == alone
    assert random.getstate() == outer_state
    for text in JUNK[:-1] if game in ("GuessTheNumber", "Mastermind") else JUNK:
        assert play(env, 0, lambda _, text=text: text)[-1][4]["invalid_move"]


@pytest.mark.full
def test_textarenas_reward_comes_at_the_end_and_its_crash_is_an_invalid_move():
    env = make("TextArena")
    low = 1
    high = 20
    reward = 0
    ended = False
    env.reset(seed=5)
    while not ended:
        assert reward == 0
        text, reward, ended, _, _ = env.step(str(guess := (low + high) // 2))
        low, high = (guess + 1, high) if "higher" in text else (low, guess - 1)
    assert reward == 1 and "Congratulations" in text
    with pytest.warns(RunWarning, match="count as invalid"):
        assert play(env, 0, lambda _: JUNK[-1])[-1][1] == -1
    with pytest.raises(UserError, match="Did you mean 'Bandit-v0'"):
        make("TextArena", game="bandit-v0")
    with pytest.raises(UserError, match="for one player"):
        make("TextArena", game="TicTacToe-v0")


GO_ONLINE = ("Hangman", "Wordle", "WordLadder", "WordSearch", "GuessWho", "TwentyQuestions")


def not_offline(*_, **__):
    pytest.fail("A game went online.")


@pytest.mark.full
def test_each_game_of_textarena_plays_or_is_refused_by_name(monkeypatch):
    import textarena

    monkeypatch.setattr("nltk.download", not_offline)
    monkeypatch.setattr("socket.socket.connect", not_offline)
    played = []
    refusals = {}
    for game in textarena.envs.registration.ENV_REGISTRY:
        if not game.endswith("-v0"):  # the others are these with other settings
            continue
        if game.removesuffix("-v0") in GO_ONLINE:
            continue
        try:
            env = make("TextArena", game=game)
        except UserError as error:
            assert game in str(error)
            refusals[game.removesuffix("-v0")] = str(error)
            continue
        played.append(game)
        examples = re.findall(r"\[[^\[\]\n]{1,24}\]", env.reset(seed=0)[0])
        episodes = []
        for _ in range(2):
            moves = itertools.chain(examples, itertools.repeat("Pardon?"))
            episodes.append(play(env, 1, lambda _, moves=moves: next(moves)))
        assert episodes[0] == episodes[1], game
        assert all(isinstance(text, str) and text for text, *_ in episodes[0]), game
        assert np.isfinite(episodes[0][-1][1]), game
    assert len(played) >= 22
    assert "syntax error" in refusals["Klondike"]
    assert "cannot start" in refusals["BabyAiText"]
    assert "several players" in refusals["Codenames"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("game", "move", "reason", "progress"),
    [
        ("Countdown", "[0 1 +]", "Invalid action format", lambda core: core._calculate_progress()),
        ("Cryptarithm", "[S 9]", "Bad action format", lambda _: 1 / 8),
        ("Slitherlink", "[h 0 0]", "Bad action format", lambda core: core._progress()),
        ("ThreeCardMonte", None, "Bad action", lambda _: 0),
    ],
)
def test_textarenas_games_that_swap_their_arguments_give_the_reason_and_the_reward(game, move, reason, progress):
    env = make("TextArena", game=f"{game}-v0")
    env.reset(seed=0)
    if move:
        text, _, ended, _, _ = env.step(move)
        assert text and not ended and "invalid" not in text
    assert f"Reason: {reason}" in env.step("Pardon?")[0]
    text, reward, ended, _, info = env.step("Pardon?")
    assert f"Invalid Move: {reason}" in text and ended and info["invalid_move"]
    assert reward == progress(env.unwrapped._core)


@pytest.mark.full
def test_a_solved_fifteen_puzzle_is_a_win():
    env = make("TextArena", game="FifteenPuzzle-v0")
    env.reset(seed=0)
    env.unwrapped._core.board = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, 14, None, 15]]
    text, reward, ended, _, info = env.step("left")
    assert "Congratulations" in text and reward == 1 and ended and not info["invalid_move"]
