"""rejax, which compiles the environment too: `rejax_agents.py WORK`. Compiling and evaluating are not timed."""

import sys
import time

import jax
import rejax
import rejax_pqn
import work


def agent_for(name: str, steps: int) -> rejax.DQN | rejax.PQN:
    job = work.WORK[name]
    if name == "minatar_pqn":
        return rejax_pqn.create(steps, own_network=False).replace(eval_freq=steps)
    return rejax.DQN.create(
        env="CartPole-v1",
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
        # Its iteration is a step of every lane, so it needs as many lanes as there are steps between updates.
        num_envs=max(job.lanes, work.UPDATE_PERIOD),
        num_epochs=max(1, job.lanes // work.UPDATE_PERIOD),
        batch_size=work.BATCH_SIZE,
        buffer_size=work.REPLAY_CAPACITY,
        fill_buffer=job.random_steps,
        target_update_freq=job.target_update_period,
        ddqn=False,
        agent_kwargs={"activation": "relu"},  # its layers are always 64-64
    )


if __name__ == "__main__":
    timed_steps = work.WORK[sys.argv[1]].timed_steps
    key = jax.random.PRNGKey(0)
    agent = agent_for(sys.argv[1], timed_steps).replace(eval_callback=lambda *_: ())
    train = jax.jit(agent.train).lower(key).compile()
    began = time.perf_counter()
    jax.block_until_ready(train(key))
    print(timed_steps / (time.perf_counter() - began))
