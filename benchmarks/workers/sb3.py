"""Stable-Baselines3: `sb3.py WORK` or `sb3.py solve SEED`."""

import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import timed_envs
import torch
import work
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack

CHECKOUT = Path(__file__).parents[2]


class NumberedTexts(gymnasium.ObservationWrapper):
    """Carries text through a VecEnv, which holds arrays only."""

    def __init__(self, env: gymnasium.Env, numbers: dict[str, int]) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Discrete(10**6)
        self._numbers = numbers

    def observation(self, observation: str) -> int:
        return self._numbers.setdefault(observation, len(self._numbers))


class EncodedTexts(VecEnvWrapper):
    """Encodes each step's observations in one PyTorch batch."""

    def __init__(self, envs: VecEnv, numbers: dict[str, int]) -> None:
        import transformers

        self._numbers = numbers
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(work.MINILM)
        self._model = transformers.AutoModel.from_pretrained(work.MINILM).eval()
        super().__init__(envs, gymnasium.spaces.Box(-np.inf, np.inf, (self._model.config.hidden_size,)))

    def reset(self) -> np.ndarray:
        return self._encode(self.venv.reset())

    def step_wait(self) -> tuple:
        numbers, rewards, dones, infos = self.venv.step_wait()
        ended = [info for info in infos if "terminal_observation" in info]
        embeddings = self._encode([*numbers, *(info["terminal_observation"] for info in ended)])
        for info, embedding in zip(ended, embeddings[len(numbers) :], strict=True):
            info["terminal_observation"] = embedding
        return embeddings[: len(numbers)], rewards, dones, infos

    @torch.inference_mode()
    def _encode(self, numbers: list[int]) -> np.ndarray:
        texts = list(self._numbers)
        batch = self._tokenizer([texts[number] for number in numbers], padding=True, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        return ((self._model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()


class MinAtarCNN(BaseFeaturesExtractor):
    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, 16 * 8 * 8)
        self.convolution = torch.nn.Conv2d(space.shape[-1], 16, 3)

    def forward(self, boards: torch.Tensor) -> torch.Tensor:
        return self.convolution(boards.permute(0, 3, 1, 2)).relu().flatten(1)


def make_envs(name: str, lanes: int) -> VecEnv:
    if name in ("maze", "novel_text"):
        sys.path.append(str(CHECKOUT))  # the maze needs nothing of ours installed
        numbers = {}
        env_id = "dopamine_lm:dopamine_lm/Maze-v0" if name == "maze" else "NovelText-v0"
        envs = make_vec_env(lambda: NumberedTexts(gymnasium.make(env_id), numbers), lanes)
        return EncodedTexts(envs, numbers)
    if name == "pong_valid":
        protocol = {"noop_max": 0, "terminal_on_life_loss": False, "action_repeat_probability": 0.25}
        return VecFrameStack(make_atari_env("ale_py:PongNoFrameskip-v4", lanes, wrapper_kwargs=protocol), 4)
    if name == "minatar":
        import minatar.gym

        minatar.gym.register_envs()
        return make_vec_env(lambda: gymnasium.make("MinAtar/Breakout-v1"), lanes)
    return make_vec_env("CartPole-v1", lanes, wrapper_class=timed_envs.FirstStep if name == "launch" else None)


def speed(name: str) -> None:
    job = work.WORK[name]
    model = DQN(
        "CnnPolicy" if name == "pong_valid" else "MlpPolicy",  # the VALID Nature CNN, or 64-64
        make_envs(name, job.lanes),
        batch_size=work.BATCH_SIZE,
        buffer_size=work.REPLAY_CAPACITY,
        learning_starts=job.random_steps,
        train_freq=max(1, work.UPDATE_PERIOD // job.lanes),
        gradient_steps=max(1, job.lanes // work.UPDATE_PERIOD),
        target_update_interval=job.target_update_period,
        exploration_initial_eps=work.EPSILON,
        exploration_final_eps=work.EPSILON,
        policy_kwargs={"features_extractor_class": MinAtarCNN, "net_arch": [128]} if name == "minatar" else None,
        device="cpu",
    )
    stopwatch = work.Stopwatch(job)
    model.learn(10**9, lambda *_: not stopwatch.finished(model.num_timesteps))


def solve(seed: int) -> None:
    # The tuned recipe for CartPole-v1 in RL Baselines3 Zoo's hyperparams/dqn.yml.
    model = DQN(
        "MlpPolicy",
        "CartPole-v1",
        learning_rate=2.3e-3,
        batch_size=64,
        buffer_size=100_000,
        learning_starts=1000,
        gamma=0.99,
        target_update_interval=10,
        train_freq=256,
        gradient_steps=128,
        exploration_fraction=0.16,
        exploration_final_eps=0.04,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
        device="cpu",
    )
    evaluation_envs = make_vec_env("CartPole-v1", work.SOLVE_EVALUATION_EPISODES, seed=seed)

    def unsolved(*_: object) -> bool:
        if model.num_timesteps % work.SOLVE_EVALUATION_PERIOD:
            return True
        return evaluate_policy(model, evaluation_envs, work.SOLVE_EVALUATION_EPISODES)[0] < work.SOLVED_RETURN

    model.learn(50_000, unsolved)
    print(time.time())  # a run that ends unsolved is counted as solved then, which favours the peer


def generation() -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(work.LANGUAGE_MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(work.LANGUAGE_MODEL)

    def generate() -> int:
        inputs = tokenizer(work.PROMPTS, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs, do_sample=True, top_k=work.TOP_K, max_new_tokens=work.NEW_TOKENS)
        return int((tokens[:, inputs["input_ids"].shape[1] :] != tokenizer.eos_token_id).sum())

    work.time_generation(generate)


if __name__ == "__main__":
    if sys.argv[1] == "solve":
        solve(int(sys.argv[2]))
    elif sys.argv[1] == "generation":
        generation()
    else:
        speed(sys.argv[1])
