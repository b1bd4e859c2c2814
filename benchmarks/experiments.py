"""The runs behind docs/reference/results.md, which learning.py makes."""

import json
import shlex
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Experiment:
    config: str  # several are parted by spaces
    environment: str | None
    seeds: int
    episodes: int  # of the final evaluation
    checkpoint: str = "latest"
    changes: dict[str, str] = field(default_factory=dict)
    final_bindings: dict[str, str] = field(default_factory=dict)
    first_seed: int = 0  # above those that were seen while the config was chosen
    run_of: str | None = None  # the task's experiment whose run it evaluates in another way
    preparation: tuple[str, ...] = ()  # commands that make its data. $DATA and $WORDS are learning.py's to fill in.

    @property
    def game(self) -> str | None:
        if "TextWorldExpress" in (self.environment or ""):
            return json.loads(self.changes.get("create_environment.kwargs", '{"game": "twc"}'))["game"]
        if "WordOrder" in (self.environment or ""):
            return json.loads(self.changes["create_environment.kwargs"])["puzzle"]
        return None

    @property
    def bindings(self) -> dict[str, str]:
        return {**({"create_environment.name": f'"{self.environment}"'} if self.environment else {}), **self.changes}


def text_game(config: str, game: str, seeds: int, episodes: int, changes: dict[str, str] | None = None) -> Experiment:
    test_games = {"create_environment.eval_kwargs": f'{{"split": "test", "num_games": {episodes}}}'}
    final_bindings = test_games if game.startswith("TextWorld") else {}
    return Experiment(
        f"text/{config}.gin", f"dopamine_lm/{game}-v0", seeds, episodes, "best", changes or {}, final_bindings
    )


def with_controls(agent: Experiment) -> dict[str, Experiment]:
    hashed = {"DQNAgent.encoder": "@HashEncoder"}
    no_updates = {"Runner.num_iterations": "1", "Runner.training_steps": "16", "Runner.evaluation_episodes": "0"}
    untrained = replace(agent, seeds=1, checkpoint="latest", changes=agent.changes | no_updates)
    at_random = {**untrained.changes, **hashed, "DQNAgent.epsilon_eval": "1"}
    return {
        "drrn": agent,
        "hash": replace(agent, seeds=1, changes=agent.changes | hashed),
        "untrained": untrained,
        "random": replace(untrained, changes=at_random),
    }


def offline(task: Experiment, files: list[str], *preparation: str, methods: dict[str, int]) -> dict[str, Experiment]:
    changes = task.changes | {"Runner.dataset": json.dumps([f"$DATA/{name}.jsonl.gz" for name in files])}
    experiments = {
        method: replace(
            task,
            config=f"{task.config} offline/{method}.gin",
            seeds=seeds,
            changes=dict(changes),
            preparation=preparation,
        )
        for method, seeds in methods.items()
    }
    if "cloning" in methods:
        cloning = experiments["cloning"]
        experiments["greedy_cloning"] = replace(cloning, final_bindings={"DQNAgent.temperature": "0"}, run_of="cloning")
    return experiments


def collect(name: str, episodes: int, source: str) -> str:
    return f"collect --output $DATA/{name}.jsonl.gz --episodes {episodes} {source}"


def maze_data(name: str, game: str) -> str:
    bindings = {
        "create_environment.name": f'"dopamine_lm/{game}-v0"',
        "create_environment.wrappers": "[@WithinOnePart]",
    }
    recipe = "--scripted --epsilon 0.85 --gin_bindings 'import benchmarks.maze_parts' " + shlex.join(as_flags(bindings))
    return collect(name, 1240, recipe)


def offline_maze(config: str, game: str, methods: dict[str, int], changes: dict[str, str]) -> dict[str, Experiment]:
    task = Experiment(f"text/{config}.gin", f"dopamine_lm/{game}-v0", 3, 25, changes=changes)
    return offline(task, [config], maze_data(config, game), methods=methods)


def by_writing(game: str, data: str, episodes: int, changes: dict[str, str], **methods: dict) -> dict[str, Experiment]:
    """Trains the small decoder on the file that the command `data` writes. Each method has its own further changes."""
    shared = {"Runner.dataset": json.dumps(data.split()[2]), "Runner.evaluation_episodes": "0", **changes}
    configs = "dialogue/{}.gin dialogue/small_decoder.gin"
    name = f"dopamine_lm/{game}-v0"
    return {
        method: Experiment(configs.format(method), name, 3, episodes, changes=shared | own, preparation=(data,))
        for method, own in methods.items()
    }


def from_a_clone(game: str, episodes: int, changes: dict[str, str]) -> Experiment:
    """Trains the small decoder online, from a clone of random play."""
    name = f"dopamine_lm/{game}-v0"
    in_game = {"create_environment.name": f'"{name}"'}
    data = collect(f"random_{game}", 100, f"--scripted --epsilon 1 {shlex.join(as_flags(in_game))}")
    shared = {"Runner.evaluation_episodes": "0", **changes}
    briefly = {"Runner.num_iterations": "1", "Runner.training_steps": "500", "LinearDecay.period": "500"}
    cloning = as_flags(in_game | shared | briefly | {"Runner.dataset": json.dumps(data.split()[2])})
    configs = "--gin_files dialogue/cloning.gin --gin_files dialogue/small_decoder.gin"
    clone = f"train --base_dir $DATA/{game}_clone {configs} --seed 20 {shlex.join(cloning)}"
    start = {"Runner.init_from": f'"$DATA/{game}_clone"', "Runner.num_iterations": "32"}
    online = "dialogue/online.gin dialogue/small_decoder.gin"
    return Experiment(online, name, 3, episodes, changes=shared | start, first_seed=4, preparation=(data, clone))


def beside_whole_returns(online: Experiment, longest_episode: int) -> dict[str, Experiment]:
    """Adds the same learner, which gets each episode's return at its end, and never bootstraps."""
    whole = {
        "create_environment.wrappers": "[@benchmarks.paid_at_the_end.PaidAtTheEnd]",
        "DQNAgent.gamma": "1",
        "DQNAgent.update_horizon": str(longest_episode),
        "AdvantageWeightedLoss.trace_decay": "1",
    }
    return {"online": online, "whole_return": replace(online, changes=online.changes | whole)}


def as_flags(bindings: dict[str, str]) -> list[str]:
    return [part for name, value in bindings.items() for part in ("--gin_bindings", f"{name}={value}")]


METHODS = dict.fromkeys(("cloning", "filtered_cloning", "monte_carlo", "cql", "implicit"), 3)
WORDS = {"create_environment.kwargs": '{"words": "$WORDS"}'}
WALLS_BUDGET = {"Runner.num_iterations": "2", "LinearDecay.period": "3200"}
WORDLE_BUDGET = {
    "Runner.training_steps": "800",
    "DQNAgent.batch_size": "128",
    "DQNAgent.temperature": "0",
    "Adam.learning_rate": "2e-3",
    "LinearDecay.period": "4000",
    "LinearDecay.final_factor": "0.2",
}
TEST_OPENINGS = {"Generation.eval_prompts": '"benchmarks/test_openings.txt"'}
SENTIMENT = Experiment("generation/sentiment.gin", None, 3, 256, final_bindings=TEST_OPENINGS)
OFFLINE = {
    "maze": offline_maze("maze", "Maze", METHODS, {}),
    "maze_walls": offline_maze("maze_walls", "MazeWallsOnly", METHODS, WALLS_BUDGET),
    "cartpole": offline(
        Experiment("classic/dqn.gin", "CartPole-v1", 3, 100),
        ["poor", "middling"],
        collect("poor", 500, "--gin_files classic/dqn.gin"),
        "train --base_dir $DATA/middling --gin_files classic/dqn.gin --seed 20 "
        "--gin_bindings Runner.num_iterations=2 --gin_bindings Runner.training_steps=1008",
        collect("middling", 100, "--base_dir $DATA/middling --epsilon 0.3"),
        methods=METHODS,
    ),
    "wordle": offline(
        Experiment("text/wordle.gin", "dopamine_lm/Wordle-v0", 1, 1000, changes=WORDS | WORDLE_BUDGET),
        ["wordle"],
        collect(
            "wordle", 30000, f"--scripted --epsilon 0.66 --gin_files text/wordle.gin {shlex.join(as_flags(WORDS))}"
        ),
        methods={"filtered_cloning": 1},
    ),
    "sentiment": offline(
        SENTIMENT,
        ["sentiment"],
        collect("sentiment", 1000, "--gin_files generation/sentiment.gin"),
        methods={"ilql": 3},
    ),
}
OFFLINE["maze_walls"]["cql"].changes["CQLLoss.cql_weight"] = "4"
MAZE_ILQL = {"ILQLLoss.expectile": "0.9"}
WRITTEN = {
    "maze": by_writing(
        "WrittenMaze",
        maze_data("written_maze", "WrittenMaze"),
        100,
        {"Dialogue.max_turns": "0"},
        cloning={},
        ilql=MAZE_ILQL,
    ),
}
WRITTEN["maze"]["greedy_cloning"] = replace(
    WRITTEN["maze"]["cloning"], final_bindings={"Decoding.temperature": "0"}, run_of="cloning"
)
WRITTEN["maze"] |= beside_whole_returns(from_a_clone("WrittenMaze", 100, {"Dialogue.max_turns": "0"}), 100)
FOUR_QUESTIONS = {
    game: Experiment(
        "dialogue/online.gin",
        "benchmarks.four_questions:FourQuestions-v0",
        3,
        100,
        changes={
            "create_environment.kwargs": f'{{"game": "{game}"}}',
            "Decoding.max_new_tokens": "4",
            "Runner.evaluation_episodes": "0",
        },
        first_seed=1,
    )
    for game in ("waiter", "courier")
}
GUESS_THE_NUMBER = Experiment(
    "dialogue/online.gin",
    "dopamine_lm/TextArena-v0",
    3,
    64,
    changes={
        "create_environment.kwargs": '{"game": "GuessTheNumber-v0"}',
        "Decoding.max_new_tokens": "8",
        "Runner.evaluation_episodes": "0",
    },
)
CLASSIC = {"cartpole": "CartPole-v1", "acrobot": "Acrobot-v1", "mountaincar": "MountainCar-v0"}
AS_DRRN = {  # what text/reader.gin changes in text/drrn.gin
    "DQNAgent.encoder": "@TransformerEncoder",
    "QHead.dueling": "False",
    "DQNAgent.replay_capacity": "100000",
    "DQNAgent.batch_size": "32",
    "Adam.learning_rate": "1e-3",
}
EXPRESS_ITERATIONS = {"arithmetic": "6", "sorting": "9", "mapreader": "9"}  # what fits into 20 minutes on one core


def express(game: str, seeds: int, changes: dict[str, str]) -> Experiment:
    chosen = {} if game == "twc" else {"create_environment.kwargs": f'{{"game": "{game}"}}'}
    return text_game("textworld_express", "TextWorldExpress", seeds, 100, chosen | changes)


def word_order(puzzle: str, config: str) -> Experiment:
    changes = {"create_environment.kwargs": f'{{"puzzle": "{puzzle}"}}', "Runner.num_iterations": "2"}
    test_words = {"create_environment.eval_kwargs": '{"split": "test"}'}
    name = "benchmarks.word_order:WordOrder-v0"
    return Experiment(f"text/{config}.gin", name, 1, 500, changes=changes | UNEVALUATED, final_bindings=test_words)


TEXT_GAMES = {
    "twc": express("twc", 3, AS_DRRN),
    **{game: express(game, 1, AS_DRRN) for game in EXPRESS_ITERATIONS},
    "textworld": text_game("textworld", "TextWorld", 3, 20),
    "maze_walls": text_game("maze_walls", "MazeWallsOnly", 3, 25),
    "text_nav": text_game("text_nav", "TextNavPartial", 3, 96),
}
LONGER = {"Runner.num_iterations": "20"}
GO_TO_LOCAL = Experiment("minigrid/dqn.gin", "BabyAI-GoToLocalS6N2-v0", 3, 500, changes=LONGER)
NO_MISSION = {"DictEncoder.encoders": '{"mission": None}', "DictEncoder.film": "False"}
MINATAR = ("Breakout", "Asterix", "Freeway", "Seaquest", "SpaceInvaders")
AS_GYMNAX = {"create_environment.kwargs": '{"sticky_action_prob": 0.0}', "Runner.max_steps_per_episode": "1000"}
UNEVALUATED = {"Runner.evaluation_episodes": "0"}
TWO_ITERATIONS = {"Runner.num_iterations": "2", "Runner.evaluation_steps": "0", "Runner.checkpoint_period": "10000"}
STICKY = {"create_environment.kwargs": '{"screen_size": 48, "noop_max": 30, "terminal_on_life_loss": True}'}
FOR_AS_LONG = {  # as atari/laptop.gin takes
    "create_environment.kwargs": '{"sticky_actions": False, "noop_max": 30}',
    "Runner.num_iterations": "7",
    "Runner.training_steps": "8000",
    "Runner.evaluation_episodes": "0",
}
REPEAT_PREVIOUS = Experiment(
    "classic/recurrent.gin",
    "popgym:popgym-RepeatPreviousEasy-v0",
    3,
    100,
    changes={"DQNAgent.gamma": "0.5", "Runner.num_iterations": "4"},
)
TRANSFORMER = Experiment(
    "classic/transformer.gin", REPEAT_PREVIOUS.environment, 3, 100, changes={"Runner.num_iterations": "4"}
)
MEDIUM = replace(TRANSFORMER, environment="popgym:popgym-RepeatPreviousMedium-v0", changes={"DQNAgent.gamma": "0.5"})
AS_FAR_BACK = {"RecurrentMemory.length": "36"}  # with its burn-in, as the transformer reads
DELAYED_CUE = replace(TRANSFORMER, environment="benchmarks.delayed_cue:DelayedCue-v0")
OWN_UNITS = {task.lower(): f"benchmarks.own_units:{task}-v0" for task in ("Inventory", "Incubator", "Bearing")}


def from_a_rules_logs(task: str, method: str) -> Experiment:
    recipe = "--scripted --epsilon 0.2 " + shlex.join(as_flags({"create_environment.name": f'"{OWN_UNITS[task]}"'}))
    changes = {"Runner.dataset": json.dumps(f"$DATA/{task}.jsonl.gz")}
    seeds = 3 if task == "inventory" else 1
    preparation = (collect(task, 300, recipe),)
    return Experiment(f"offline/{method}.gin", OWN_UNITS[task], seeds, 500, changes=changes, preparation=preparation)


EXPERIMENTS = {
    **{
        f"{task}/{agent}": Experiment(f"classic/{agent}.gin", name, 3 if task == "inventory" else 1, 500)
        for task, name in OWN_UNITS.items()
        for agent in ("dqn", "rainbow", "pqn")
    },
    **{f"{task}/{method}": from_a_rules_logs(task, method) for task in OWN_UNITS for method in ("cql", "implicit")},
    **{
        f"minatar_{game.lower()}/{agent}": Experiment(
            f"minatar/{agent}.gin", f"MinAtar/{game}-v1", 3 if game == "Breakout" else 1, 128, changes=UNEVALUATED
        )
        for game in MINATAR
        for agent in ("dqn", "pqn")
    },
    "minatar_breakout_as_gymnax/pqn": Experiment(
        "minatar/pqn.gin", "MinAtar/Breakout-v1", 3, 128, changes=UNEVALUATED | AS_GYMNAX
    ),
    "minatar_breakout/pqn_bfloat16": Experiment(
        "minatar/pqn.gin",
        "MinAtar/Breakout-v1",
        1,
        128,
        changes=UNEVALUATED | {"SmallCNN.dtype_policy": '"mixed_bfloat16"'},
    ),
    "repeat_previous/recurrent": REPEAT_PREVIOUS,
    "repeat_previous/no_memory": replace(
        REPEAT_PREVIOUS, seeds=1, changes=REPEAT_PREVIOUS.changes | {"DQNAgent.memory": "None"}
    ),
    "repeat_previous/transformer": TRANSFORMER,
    "repeat_previous_medium/transformer": MEDIUM,
    "repeat_previous_medium/recurrent": replace(
        MEDIUM, config="classic/recurrent.gin", seeds=1, changes=MEDIUM.changes | AS_FAR_BACK
    ),
    "delayed_cue/transformer": DELAYED_CUE,
    "delayed_cue/recurrent": replace(
        DELAYED_CUE, config="classic/recurrent.gin", seeds=1, changes=DELAYED_CUE.changes | AS_FAR_BACK
    ),
    "maze/dqn": Experiment("text/maze.gin", "dopamine_lm/Maze-v0", 3, 25),
    **{
        f"{task}/{agent}": Experiment(f"classic/{agent}.gin", name, 5, 100)
        for task, name in CLASSIC.items()
        for agent in ("dqn", "rainbow")
    },
    "mountaincar/repeats": Experiment("classic/mountain_car.gin", "MountainCar-v0", 5, 100),
    **{
        f"{game.lower()}/laptop": Experiment("atari100k/laptop.gin", game, 1, 100)
        for game in ("RoadRunner", "KungFuMaster")
    },
    "pong/atari_laptop": Experiment("atari/laptop.gin", "Pong", 3, 30, first_seed=2),
    "breakout/atari_laptop": Experiment("atari/laptop.gin", "Breakout", 1, 30),
    # Apart from roadrunner/, whose curves `plot` draws by eval_return, which this config does not log.
    "roadrunner_in_minutes/atari_laptop": Experiment("atari/laptop.gin", "RoadRunner", 1, 30),
    "pong_sticky/atari_laptop_sticky": Experiment("atari/laptop.gin", "Pong", 1, 30, changes=STICKY, first_seed=2),
    "pong/trial": Experiment("benchmarks/pong_trial.gin", "Pong", 1, 30, changes={"Runner.keep_every": "1"}),
    "pong/dqn": Experiment("atari/dqn.gin", "Pong", 1, 30, changes=FOR_AS_LONG),
    "breakout/dopamine_rainbow": Experiment("$GIN/rainbow.gin", "Breakout", 1, 30, changes=TWO_ITERATIONS),
    **{f"{task}/{name}": each for task, agent in TEXT_GAMES.items() for name, each in with_controls(agent).items()},
    "twc/reader": express("twc", 3, {}),
    **{
        f"{game}/{name}": express(game, 1, changes | {"Runner.num_iterations": iterations})
        for game, iterations in EXPRESS_ITERATIONS.items()
        for name, changes in (("reader", {}), ("drrn_as_long", AS_DRRN))
    },
    **{
        f"word_order_{puzzle}/{config}": word_order(puzzle, config)
        for puzzle in ("where", "given", "carried")
        for config in ("reader", "drrn")
    },
    "doorkey/dqn": Experiment("minigrid/dqn.gin", "MiniGrid-DoorKey-5x5-v0", 3, 100),
    "gotolocal/dqn": GO_TO_LOCAL,
    "gotolocal/no_mission": replace(GO_TO_LOCAL, seeds=1, changes=LONGER | NO_MISSION),
    **{f"written_{task}/{name}": each for task, methods in WRITTEN.items() for name, each in methods.items()},
    **{f"waiter/{name}": each for name, each in beside_whole_returns(FOUR_QUESTIONS["waiter"], 8).items()},
    "courier/online": replace(FOUR_QUESTIONS["courier"], seeds=1),
    "guess_the_number/online": GUESS_THE_NUMBER,
    "guess_the_number/untuned": replace(
        GUESS_THE_NUMBER, seeds=1, final_bindings={"Decoding.beta": "0"}, run_of="online"
    ),
    "sentiment/soft_q": SENTIMENT,
    **{f"offline_{task}/{name}": each for task, methods in OFFLINE.items() for name, each in methods.items()},
}
