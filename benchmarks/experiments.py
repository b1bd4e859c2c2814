"""The runs behind docs/results.md, which learning.py makes."""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Experiment:
    config: str
    environment: str
    seeds: int
    episodes: int  # of the final evaluation
    checkpoint: str = "latest"
    changes: dict[str, str] = field(default_factory=dict)
    final_bindings: dict[str, str] = field(default_factory=dict)

    @property
    def bindings(self) -> dict[str, str]:
        return {"create_environment.name": f'"{self.environment}"', **self.changes}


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


CLASSIC = {"cartpole": "CartPole-v1", "acrobot": "Acrobot-v1", "mountaincar": "MountainCar-v0"}
TEXT_GAMES = {
    "twc": text_game("textworld_express", "TextWorldExpress", 3, 100),
    **{
        game: text_game(
            "textworld_express", "TextWorldExpress", 1, 100, {"create_environment.kwargs": f'{{"game": "{game}"}}'}
        )
        for game in ("arithmetic", "sorting", "mapreader")
    },
    "textworld": text_game("textworld", "TextWorld", 3, 20),
    "maze_walls": text_game("maze_walls", "MazeWallsOnly", 3, 25),
    "text_nav": text_game("text_nav", "TextNavPartial", 3, 96),
}
EXPERIMENTS = {
    "maze/dqn": Experiment("text/maze.gin", "dopamine_lm/Maze-v0", 3, 25),
    **{
        f"{task}/{agent}": Experiment(f"classic/{agent}.gin", name, 5, 100)
        for task, name in CLASSIC.items()
        for agent in ("dqn", "rainbow")
    },
    **{
        f"{game.lower()}/laptop": Experiment("atari100k/laptop.gin", game, 1, 30)
        for game in ("RoadRunner", "KungFuMaster")
    },
    **{f"{task}/{name}": each for task, agent in TEXT_GAMES.items() for name, each in with_controls(agent).items()},
}
