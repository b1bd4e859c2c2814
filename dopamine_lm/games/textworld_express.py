"""TextWorldExpress (Jansen and Côté 2023), through its Java engine."""

import functools
import json
import shutil
from typing import Any

import gymnasium

from dopamine_lm.config.values import PositiveCount, checked
from dopamine_lm.envs.spec import text_space
from dopamine_lm.errors import UserError, import_extra
from dopamine_lm.games.common import Info, Split, Start, Step, pick


class TextWorldExpress(gymnasium.Env[str, str]):
    """A TextWorldExpress game. The reward is the change in the score, which runs from 0 to 1 and is 0 on failure.

    Args:
        game: such as 'twc', 'arithmetic', 'sorting', 'mapreader', 'coin' or 'cookingworld'.
        params: the game's parameters in the engine's syntax, such as 'numLocations=1,includeDoors=0'.
        num_games: how many of the split's 1,000 games to play, starting from the first.
    """

    def __init__(self, game: str = "twc", params: str = "", split: Split = "train", num_games: int = 1000) -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._split = checked("split", Split, split)
        self._engine = _java().jvm.textworldexpress.runtime.PythonInterface()
        refusal = self._engine.load(checked("game", str, game), checked("params", str, params))
        split_seeds = getattr(self._engine, f"getSeeds{split.title()}")()
        seeds = list(split_seeds.subList(0, 1))
        count = checked("num_games", PositiveCount, num_games)
        self._seeds = range(seeds[0], seeds[0] + count)
        if num_games > 1000:
            raise UserError(f"num_games is {num_games}, and a split of TextWorldExpress has 1,000.")
        # The engine rejects a non-numeric parameter only when it generates a game.
        if refusal or self._new_game(seeds[0])["taskfailure"]:
            reason = refusal or "Each parameter is name=number."
            raise UserError(f"TextWorldExpress cannot make {game!r} with the params {params!r}. {reason}")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        game_seed = pick(self._seeds, seed, self.np_random)
        state = self._new_game(game_seed)
        self._score = 0.0
        return f"{self._engine.getTaskDescription()}\n\n{state['observation'].strip()}", _info(state)

    def step(self, action: str) -> Step:
        state = json.loads(self._engine.stepJSON(action))
        before = self._score
        self._score = max(0.0, state["score"])
        info = _info(state)
        ended = info["won"] or state["taskfailure"]
        return state["observation"].strip(), self._score - before, ended, False, info

    def _new_game(self, seed: int) -> dict[str, Any]:
        return dict(json.loads(self._engine.generateNewGameJSON(seed, self._split, False)))


def _info(state: dict[str, Any]) -> Info:
    return {"valid_actions": state["validActions"], "won": state["tasksuccess"] or state["score"] >= 1}


@functools.cache
def _java() -> Any:
    """Starts one JVM for all environments, where the package would start one for each. It exits with this process."""
    package = import_extra("textworld_express.constants", "textworld-express")
    py4j = import_extra("py4j.java_gateway", "textworld-express")
    if not shutil.which("java"):
        raise UserError("TextWorldExpress needs Java, and no java is on the PATH. Install a JRE, such as default-jre.")
    port, token = py4j.launch_gateway(
        classpath=package.JAR_PATH,
        cwd=package.BASEPATH,
        java_path=shutil.which("java"),
        javaopts=["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"],  # JVM threads would compete with the learner
        die_on_exit=True,
        create_new_process_group=True,  # Ctrl-C must not kill the JVM while the run saves
        enable_auth=True,
    )
    return py4j.JavaGateway(gateway_parameters=py4j.GatewayParameters(port=port, auth_token=token))
