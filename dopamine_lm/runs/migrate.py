"""Turns what an earlier release stored into today's form, as it is opened. No other module knows the old formats.

What made an old run different becomes data: ordinary settings, which the run inherits, and its stored spaces. The files
stay as they are until the run's next save. docs/reference/run_folder.md lists what each format lacked.
"""

import functools
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from dopamine_lm.config.settings import Settings
from dopamine_lm.errors import warn
from dopamine_lm.runs import bundles
from dopamine_lm.runs.checkpoint import FORMAT_VERSION, Checkpoint, Chunks, oldest_first
from dopamine_lm.utils.padding import PADDING

Manifest = dict[str, Any]
State = dict[str, Any]
Weights = dict[str, np.ndarray]

# A run that began in one of these formats, or before it, keeps these settings: our defaults and configs have moved on.
_INHERITED = {
    1: ("create_environment.kwargs", "DQNAgent.encoder", "DQNAgent.image_format", ".ema_overwrite_frequency"),
    2: (
        *("DQNAgent.scale_rewards", "DQNAgent.scale_observations"),
        *("DQNAgent.epsilon_train", "DQNAgent.epsilon_decay_period"),
        *("QLearningLoss.huber_delta", "Categorical.vmax", "HLGauss.vmax", "TextMemory.repeat_penalty"),
        *("MunchausenLoss.temperature", "MunchausenLoss.bonus_limit", "MunchausenLoss.huber_delta"),
        *("SoftQLoss.beta", "Decoding.beta", "Lora.kl_weight", "MLP.layer_norm", "CQLLoss.cql_weight"),
        *("Truncation.default_length", "Truncation.keeps_opening", "LlamaTokenizer.as_saved"),
        *("TransformerEncoder.pooling", "Lora.blocks"),
    ),
}
# Up to format 2, text/textworld_express.gin was a DRRN, and it is now a Reader with these settings of its own.
_EXPRESS = "'dopamine_lm/TextWorldExpress-v0'"
_OF_THE_READER = ("DQNAgent.encoder", "QHead.dueling", ".replay_capacity", ".batch_size", "Adam.learning_rate")
# Up to format 2, dialogue/online.gin was path consistency. Such a run goes on with a new critic, at its own pace.
_WITH_CRITIC = {"DQNAgent.head": "@TurnCritic", "DQNAgent.loss": "@AdvantageWeightedLoss"}
_PACE = (
    *(".training_steps", ".update_horizon", ".replay_capacity", ".min_replay_history", "update_period"),
    ".learning_rate_schedule",
)
_NEVER = 2**31 - 1  # a period that no run reaches


def inherited(stored: Settings, began_in: int) -> Settings:
    """Picks the settings that an old run lays over today's defaults and shipped configs."""
    endings: tuple[str, ...] = ()
    for version, names in _INHERITED.items():
        if began_in <= version:
            endings += names
    if began_in <= 2 and stored.get("create_environment.name") == _EXPRESS:
        endings += _OF_THE_READER
    if began_in <= 2 and _has_critic(stored):
        endings += (*_WITH_CRITIC, *_PACE)
    return {name: value for name, value in stored.items() if name.endswith(endings)}


def settings(stored: Settings, began_in: int) -> Settings:
    """Adds the settings that say what the run's release did without being told."""
    added: Settings = {}
    if began_in <= 2 and "DQNAgent.gamma" in stored:
        added |= {"DQNAgent.scale_rewards": "False", "DQNAgent.scale_observations": "False"}
    if began_in == 1:
        added |= _default_encoder(stored) | _raw_atari(stored) | _idle_averages(stored)
    if began_in <= 2:
        added |= _short_texts(stored) | _mean_pooling(stored)
    return stored | added


def manifest(stored: Manifest, began_in: int) -> Manifest:
    if stored.get("format_version") == FORMAT_VERSION:
        return stored
    migrated: Manifest = {"foreign_agent": None} | stored
    migrated["settings"] = settings(stored["settings"], began_in)
    is_dialogue = stored["settings"].get("Runner.generation") == "None"
    if is_dialogue and stored["settings"].get("DQNAgent.loss") == "@PathConsistencyLoss":
        migrated["settings"] |= _WITH_CRITIC
    if began_in > 1 or not stored["environment"]:
        return migrated
    if stored["settings"].get("Runner.generation", "None") != "None":
        return migrated | {"environment": None}
    shape = stored["environment"]["layout"].get("shape", ())
    if len(shape) >= 3 and not migrated["foreign_agent"]:
        migrated["settings"]["DQNAgent.image_format"] = "'channels_last'"
    migrated["environment"] = stored["environment"] | {"calls_action_masks": False}
    return migrated


def weights(stored: Mapping[str, np.ndarray], manifest: Mapping[str, Any], network: Any) -> Weights:
    """Names an old policy's weights as this QNetwork does."""
    migrated = dict(stored)
    if manifest.get("format_version") == FORMAT_VERSION:
        return migrated
    of_head = [name for name in network.variables if name.startswith("head/")]
    if _has_critic(manifest["settings"]):
        of_adapters = {name: value for name, value in migrated.items() if not name.startswith("head/")}
        return of_adapters | {name: network.variables[name].numpy() for name in of_head}
    for name, variable in network.variables.items():
        if name in of_head and name not in stored and hasattr(variable, "path"):
            layer_and_variable = variable.path.split("/")[-2:]
            by_path = "/".join(["head", *layer_and_variable])  # as format 1 named a user's head's
            by_order = f"head/{of_head.index(name)}"  # as format 2 named those of a user's subclass of our head
            for old_name in {by_path, by_order} & migrated.keys():
                migrated[name] = migrated.pop(old_name)
        if name.startswith("untracked/"):  # it was neither trained nor saved
            migrated[name] = variable.numpy()
    return migrated


def checkpoint(stored: Checkpoint, began_in: int) -> Checkpoint:
    if stored.manifest.get("format_version") == FORMAT_VERSION:
        return stored
    if began_in == 1 and "ClassifierReward.model_name" in stored.manifest["settings"]:
        warn("ClassifierReward may score otherwise than when this run began. docs/reference/run_folder.md says when.")
    return _OldCheckpoint(stored.folder, began_in)


def fit_to(saved: Checkpoint, agent: Any) -> None:
    """Tells an old checkpoint of the new Agent that takes it over. What it lacks starts as that agent has it."""
    if isinstance(saved, _OldCheckpoint):
        saved.agent = agent


class _OldCheckpoint(Checkpoint):
    """Reads a checkpoint of an earlier format as if it were of today's."""

    def __init__(self, folder: Path, began_in: int) -> None:
        super().__init__(folder)
        self.manifest = manifest(self.manifest, began_in)
        self.agent: Any = None
        self._began_in = began_in

    def policy(self) -> Weights:
        return weights(super().policy(), self.manifest, self.agent.task.network)

    def training(self) -> State:
        state: State = {"untuned": {}, "stopped_under": None, "samples": [0, 0], "health": {"values": None, "said": []}}
        state |= super().training()
        if "agent" not in state:  # the user's own agent saved itself
            return state
        state["collector"].setdefault("tally", {})
        if self._began_in == 1:  # its input files are read otherwise today, and replay already holds their rows
            state["collector"].pop("data", None)
            state["collector"].pop("prompts", None)
        replay_state, _ = self._replay
        state["agent"]["replay"] = replay_state
        if self.agent:
            state["agent"] = self._completed(state["agent"])
        return state

    def replay_chunks(self) -> Chunks:
        _, chunks = self._replay
        blank = self.agent.task.new_store().blank
        if "Decoding.top_k" in self.manifest["settings"] and isinstance(blank, dict):
            return {name: functools.partial(_with_prompts_as, blank, read) for name, read in chunks.items()}
        return chunks

    @functools.cached_property
    def _replay(self) -> tuple[State, Chunks]:
        state = super().training()["agent"]["replay"]
        chunks = super().replay_chunks()
        stored = self.manifest["settings"]
        capacity = int(stored["DQNAgent.replay_capacity"])
        is_logged = stored.get("Runner.dataset", "None") != "None"
        if "step_count" in state:
            if is_logged:  # the slot before an episode's first row is numbered by the capacity
                read_oldest = next(read for ring, _, read in oldest_first(chunks) if ring == "steps")
                first_rows = read_oldest()
                capacity = int(first_rows["previous"][0])
            return state | {"capacity": capacity}, chunks
        horizon = int(stored["DQNAgent.update_horizon"])
        if is_logged:
            stack_size = int(stored["DQNAgent.stack_size"])
            capacity = max(state["observation_count"], 2 * (stack_size + horizon))
        gamma = float(stored["DQNAgent.gamma"])
        state, chunks = replay_of_format_1(state, chunks, capacity, horizon, gamma)
        if "Decoding.top_k" in stored:
            sizes = [int(stored[f"Decoding.{name}"]) for name in ("max_new_tokens", "top_k", "top_k")]
            chunks = {name: functools.partial(_with_entries, read, sizes) for name, read in chunks.items()}
        return state, chunks

    def _completed(self, stored: State) -> State:
        fresh = self.agent.state()
        state = fresh | stored
        learner = fresh["learner"] | stored["learner"]
        state["learner"] = learner
        state["parts"] = fresh["parts"] | stored.get("parts", {})
        if "parts" not in stored:  # format 1 saved one part, and only the memories of text games
            state["parts"]["exploration"]["own"] = bundles.encode(stored.get("repeats") or [], "repeats")
            state["memories"] = stored.get("memories") or [None] * len(stored["replay"]["lanes"])
        if "waiting" in fresh and "waiting" not in stored:  # a run on prompts kept a memory that held nothing
            state["memories"] = []
        elif "waiting" in stored:  # a dialogue's memory was a list of turns
            state["memories"] = [{"messages": list(itertools.chain(*turns))} for turns in stored["memories"]]
        units = self.manifest["settings"].get("RecurrentMemory.units")
        if units:  # the policy makes the next hidden state
            state["memories"] = [np.zeros(int(units), np.float32) for _ in state["memories"]]
        if _has_critic(self.manifest["settings"]):
            warn("This run learned by path consistency. It goes on with its adapters and replay, and a new TurnCritic.")
            learner["optimizer"] = fresh["learner"]["optimizer"]
            state["parts"]["loss"] = fresh["parts"]["loss"]
        for role, part in fresh["parts"].items():
            own = state["parts"][role]
            own["variables"] = _among(own["variables"], part["variables"])
        if fresh["learner"]["target"]:
            target = learner["target"] or self.policy()
            learner["target"] = weights(target, self.manifest, self.agent.task.network)
        if len(learner["optimizer"]) < len(fresh["learner"]["optimizer"]):
            warn("This run has variables that its release did not train. They now do, and the optimizer starts afresh.")
            learner["optimizer"] = fresh["learner"]["optimizer"]
        return state


def _has_critic(settings: Settings) -> bool:
    return _WITH_CRITIC.items() <= settings.items()


def _among(stored: list[np.ndarray], fresh: list[np.ndarray]) -> list[np.ndarray]:
    """Today we find more of a part's variables, in the same order. Those that were not saved keep their first value."""
    waiting = list(stored)
    merged = []
    for variable in fresh:
        if waiting and waiting[0].shape == variable.shape:
            merged.append(waiting.pop(0))
        else:
            merged.append(variable)
    return stored if waiting else merged


def _short_texts(stored: Settings) -> Settings:
    """Up to format 2, a model read 512 tokens, lost a longer text's beginning, and took tokenizer.json as it was."""
    if not any(name.endswith(".model_name") for name in stored):
        return {}
    return {"Truncation.default_length": "512", "Truncation.keeps_opening": "False", "LlamaTokenizer.as_saved": "True"}


def _mean_pooling(stored: Settings) -> Settings:
    """Up to format 2, a text's features were the mean of its hidden states, whatever the model's own pooling."""
    models = [name for name in stored if name.endswith("TransformerEncoder.model_name")]
    return {name.removesuffix("model_name") + "pooling": "'mean'" for name in models}


def _default_encoder(stored: Settings) -> Settings:
    """Format 1 did not name the encoder that it chose, but has its settings."""
    parts = {name.rpartition(".")[0] for name in stored}
    built = parts & {"MLP", "NatureCNN", "TransformerEncoder"}
    is_chosen = stored.get("DQNAgent.encoder") == "None" and "Decoding.top_k" not in stored
    return {"DQNAgent.encoder": f"@{min(built)}"} if is_chosen and built else {}


def _raw_atari(stored: Settings) -> Settings:
    """Format 1 gave ale-py's own environment for a Gym-era id. Today, one of ale-py's own kwargs asks for that."""
    with_module = stored.get("create_environment.name", "None").strip("'")
    name = with_module.rpartition(":")[2]
    if not re.search("-v[04]$", name) or stored["create_environment.kwargs"] not in ("None", "{}"):
        return {}
    import ale_py  # noqa: F401  (registers the ids)

    spec = gymnasium.registry.get(name)
    if spec is None or spec.entry_point != "ale_py.env:AtariEnv":
        return {}
    kwargs = {"obs_type": spec.kwargs.get("obs_type", "rgb")}
    return {"create_environment.kwargs": repr(kwargs)}


def _idle_averages(stored: Settings) -> Settings:
    """Format 1 accepted an average of the weights that never replaces them."""
    averaging = [name.removesuffix("use_ema") for name in stored if name.endswith("use_ema") and stored[name] == "True"]
    periods = [f"{optimizer}ema_overwrite_frequency" for optimizer in averaging]
    return {name: str(_NEVER) for name in periods if stored[name] == "None"}


def _with_entries(read: Any, sizes: list[int]) -> dict[str, Any]:
    """Format 1 packed the entries of a language model's state into one vector. The last takes what is left."""
    chunk = read()
    if "rows" in chunk:
        packed = chunk.pop("rows")
        entries = np.split(packed, np.cumsum(sizes), axis=1)
        chunk["entries"] = [{"rows": rows} for rows in entries]
    return chunk


def _with_prompts_as(blank: dict[str, np.ndarray], read: Any) -> dict[str, Any]:
    """With trainable layers, a state's last entry is its prompt, padded to the longest that its release read."""
    chunk = read()
    if "entries" in chunk:
        prompts = chunk["entries"][-1]["rows"]
        length = len(blank["context"])
        padded = np.pad(prompts, [(0, 0), (length, 0)], constant_values=PADDING)
        chunk["entries"][-1] = {"rows": padded[:, -length:]}
    return chunk


# The stack of slots, the slot that it ends at, the action, the return, and whether it is terminal.
Transition = tuple[list[int], int, int, float, bool]


def replay_of_format_1(state: State, chunks: Chunks, capacity: int, horizon: int, gamma: float) -> tuple[State, Chunks]:
    """Format 1 holds finished n-step transitions in place of single steps.

    Every step and window keeps its slot, so the sampler draws the same transitions as before.
    """
    numbers = range(state["first_transition"], state["transition_count"])
    transitions: list[Transition] = []
    for ring, rows, read in oldest_first(chunks):
        if ring == "transitions":
            evicted = max(0, numbers.start - rows.start)
            transitions += _transitions_in(read())[evicted:]
    for lane in state["lanes"]:  # the steps that were still short of n successors
        for index, (stack, action, _) in enumerate(lane["waiting"]):
            rewards = [reward for _, _, reward in lane["waiting"][index:]]
            total = sum(gamma**delay * reward for delay, reward in enumerate(rewards))
            transitions.append((stack, lane["stack"][-1], action, total, False))

    steps, successors = _single_steps(transitions, capacity, horizon, gamma)
    for lane in state["lanes"]:
        _link(steps["previous"], lane["stack"])

    def read_steps(rows: range, read: Any) -> dict[str, Any]:
        slots = np.arange(rows.start, rows.stop) % capacity
        return read() | {name: column[slots] for name, column in steps.items()}

    firsts = [successors[stack[-1]] for stack, *_ in transitions[: len(numbers)]]
    converted: dict[str, Any] = {f"windows-{numbers.start}-{numbers.stop}": lambda: {"first_steps": firsts}}
    for ring, rows, read in oldest_first(chunks):
        if ring == "observations":
            converted[f"steps-{rows.start}-{rows.stop}"] = functools.partial(read_steps, rows, read)
    lanes = []
    for lane in state["lanes"]:
        waiting = [successors[stack[-1]] for stack, *_ in lane["waiting"]]
        lanes.append({"newest": lane["stack"][-1], "waiting": waiting})
    counts = {"step_count": state["observation_count"], "first_window": numbers.start, "window_count": numbers.stop}
    return {**counts, "capacity": capacity, "lanes": lanes, "sampler": state["sampler"]}, converted


def _transitions_in(chunk: State) -> list[Transition]:
    stacks = chunk["stacks"][:, 0].tolist()
    ends = chunk["stacks"][:, 1, -1].tolist()  # the newest slot of the next state's stack
    actions = chunk["actions"].tolist()
    returns = chunk["rewards"].tolist()
    terminals = (chunk["discounts"] == 0).tolist()
    return list(zip(stacks, ends, actions, returns, terminals, strict=True))


def _single_steps(
    transitions: list[Transition], capacity: int, horizon: int, gamma: float
) -> tuple[dict[str, np.ndarray], dict[int, int]]:
    """Returns the columns of the `steps` ring, and each slot's successor.

    It works backwards. The transition that follows another in its episode ends at the same slot, or one step later.
    The difference between their returns is the first one's own reward.
    """
    actions = np.zeros(capacity, np.int32)
    rewards = np.zeros(capacity)
    terminals = np.zeros(capacity, bool)
    previous = np.full(capacity + 1, capacity, np.int32)
    successors: dict[int, int] = {}
    longest: dict[int, tuple[int, float]] = {}  # by the slot it ends at: a transition's start and return
    for stack, end, action, total, terminal in reversed(transitions):
        after_end = successors.get(end, capacity)
        if end in longest:
            step, later = longest[end]
            reward = total - gamma * later
        elif after_end in longest and longest[after_end][0] != end:
            step, later = longest[after_end]
            reward = total - gamma * later + gamma**horizon * rewards[after_end]
        else:
            step = end
            reward = total
            terminals[end] = terminal
        start = stack[-1]
        successors[start] = step
        longest[end] = (start, total)
        actions[step] = action
        rewards[step] = reward
        _link(previous, [*stack, step])
    return {"actions": actions, "rewards": rewards, "terminals": terminals, "previous": previous}, successors


def _link(previous: np.ndarray, slots: list[int]) -> None:
    previous[slots[1:]] = slots[:-1]
