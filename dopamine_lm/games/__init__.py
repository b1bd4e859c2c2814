"""The text games that ship with the package. Each module is imported when its game is first made."""

import gymnasium

_MAX_STEPS = 50


def register() -> None:
    for name, entry_point, max_steps, kwargs in (
        ("Maze", "maze:Maze", 100, {}),
        ("MazeWallsOnly", "maze:Maze", 100, {"show_position": False}),
        ("TextNav", "text_nav:TextNav", _MAX_STEPS, {}),
        ("TextNavPartial", "text_nav:TextNav", _MAX_STEPS, {"partial": True}),
        ("Wordle", "wordle:Wordle", None, {}),
        ("ChessEndgame", "chess_endgame:ChessEndgame", None, {}),
        ("TwentyQuestions", "twenty_questions:TwentyQuestions", None, {}),
        ("WrittenMaze", "written:WrittenMaze", 100, {}),
        ("WrittenMazeWallsOnly", "written:WrittenMaze", 100, {"show_position": False}),
        ("WrittenTextNav", "written:WrittenTextNav", _MAX_STEPS, {}),
        ("WrittenTextNavPartial", "written:WrittenTextNav", _MAX_STEPS, {"partial": True}),
        ("WrittenWordle", "written:WrittenWordle", None, {}),
        ("WrittenChess", "written_chess:WrittenChess", 400, {}),
        ("WrittenChessEndgame", "written_chess:WrittenChess", 400, {"endgame": True}),
        ("WrittenTwentyQuestions", "written_twenty_questions:written_twenty_questions", None, {}),
        ("GuessMyCity", "guess_my_city:guess_my_city", None, {}),
        ("CarDealer", "car_dealer:CarDealer", None, {}),
        ("TextArena", "textarena:TextArena", None, {}),
        ("TextWorld", "textworld:TextWorld", _MAX_STEPS, {}),
        ("TextWorldExpress", "textworld_express:TextWorldExpress", _MAX_STEPS, {}),
    ):
        gymnasium.register(
            f"dopamine_lm/{name}-v0",
            f"{__name__}.{entry_point}",
            max_episode_steps=max_steps,
            disable_env_checker=True,  # it warns of every text that has a character outside a fixed set
            kwargs=kwargs,
        )
