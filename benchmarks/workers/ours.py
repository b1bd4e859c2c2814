"""dopamine_lm: `ours.py WORK [LANES or WORKERS [DTYPE_POLICY]]` or `ours.py solve SEED`."""

import sys
import tempfile
import time

import gin
import work

import dopamine_lm as dlm

PLAIN_DQN = ["DQNAgent.update_horizon = 1", "QLearningLoss.double = False", "QLearningLoss.huber_delta = 1.0"]
CARTPOLE = ("classic/dqn.gin", [*PLAIN_DQN, "MLP.hidden_sizes = (64, 64)"])
CONFIGS = {
    "cartpole_32": CARTPOLE,
    "cartpole_1": CARTPOLE,
    "pong_valid": ("atari/dqn.gin", ["NatureCNN.padding = 'valid'", "DQNAgent.optimizer = @Adam"]),
    "pong_dqn": ("atari/dqn.gin", []),
    # Dopamine's Rainbow has three of the six parts.
    "pong_rainbow": (
        "atari/rainbow.gin",
        ["QLearningLoss.double = False", "QHead.dueling = False", "QHead.noisy = False"],
    ),
    "waiting": (CARTPOLE[0], [*CARTPOLE[1], "create_environment.wrappers = [@timed_envs.Waiting]"]),
    "launch": (CARTPOLE[0], [*CARTPOLE[1], "create_environment.wrappers = [@timed_envs.FirstStep]"]),
    "minatar": ("minatar/dqn.gin", []),
    "minatar_pqn": ("minatar/pqn.gin", []),
    "novel_text": (
        "text/maze.gin",
        [*PLAIN_DQN, "QHead.hidden_sizes = (64, 64)", "create_environment.name = 'timed_envs:NovelText-v0'"],
    ),
    "maze": ("text/maze.gin", [*PLAIN_DQN, "QHead.hidden_sizes = (64, 64)"]),
}


@gin.configurable
def after_iteration(metrics: dict) -> None:
    work.take_turn()


def speed(folder: str, name: str, count: int | None) -> None:
    job = work.WORK[name]
    config, bindings = CONFIGS[name]
    turns = 5 if name.startswith("pong") else 12
    settings = {
        "Runner.num_envs": job.lanes,
        "Runner.training_steps": job.warm_up_steps,
        "Runner.num_iterations": 1 + (turns if work.TAKES_TURNS else job.timed_steps // job.warm_up_steps),
        "Runner.callbacks": "[@after_iteration]",
        "Runner.evaluation_episodes": 0,
        "DQNAgent.batch_size": work.BATCH_SIZE,
        "DQNAgent.update_period": work.UPDATE_PERIOD,
        "DQNAgent.replay_capacity": work.REPLAY_CAPACITY,
        "DQNAgent.min_replay_history": job.random_steps,
        "DQNAgent.target_update_period": job.target_update_period,
        "DQNAgent.epsilon_train": work.EPSILON,
        "DQNAgent.epsilon_decay_period": 0,
    }
    if name == "minatar_pqn":  # its config is the work
        settings = {key: value for key, value in settings.items() if key.startswith("Runner.")}
        settings["DQNAgent.epsilon_decay_period"] = 0
    if sys.argv[3:]:
        settings["NatureCNN.dtype_policy"] = repr(sys.argv[3])
    if count:
        settings["Runner.num_workers" if name == "waiting" else "Runner.num_envs"] = count
    dlm.train(folder, [config], [*bindings, *(f"{name} = {value}" for name, value in settings.items())])
    rates = dlm.load_metrics(folder).steps_per_second[1:]
    print(len(rates) / (1 / rates).sum())


def solve(folder: str, seed: int) -> None:
    def stop_when_solved(metrics: dict) -> None:
        if metrics["eval_return"] >= work.SOLVED_RETURN:
            print(time.time())
            sys.exit()

    dlm.load_gin_configs(["classic/dqn.gin"])
    dlm.Runner(
        folder,
        num_iterations=100_000 // work.SOLVE_EVALUATION_PERIOD,
        training_steps=work.SOLVE_EVALUATION_PERIOD,
        evaluation_episodes=work.SOLVE_EVALUATION_EPISODES,
        callbacks=[stop_when_solved],
        seed=seed,
    ).run_experiment()
    print("inf")


def generation(folder: str) -> None:
    settings = {
        "Runner.num_envs": len(work.PROMPTS),
        "Runner.num_iterations": 1,
        "Runner.training_steps": len(work.PROMPTS),
        "Runner.evaluation_episodes": 0,
        "Decoding.max_new_tokens": work.NEW_TOKENS,
        "Decoding.top_k": work.TOP_K,
    }
    bindings = [f"{name} = {value}" for name, value in settings.items()]
    model = dlm.tune(folder, work.LANGUAGE_MODEL, work.PROMPTS, lambda _, texts: [0] * len(texts), bindings)
    # What `generate` calls, which alone tells how many tokens there were.
    work.time_generation(lambda: sum(len(each.tokens) for each in model._sampler.complete(work.PROMPTS, seed=0)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if sys.argv[1] == "solve":
            solve(scratch, int(sys.argv[2]))
        elif sys.argv[1] == "generation":
            generation(scratch)
        else:
            speed(scratch, sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else None)
