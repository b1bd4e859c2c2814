"""d3rlpy's side of against_d3rlpy.py. It takes a job as JSON, and prints the result as JSON on its last line."""

import json
import sys
import time
import types

import d3rlpy
import numpy as np
import torch
from logged_problems import GAMMA, true_returns

UPDATES = 8000  # as in our configs
QUIET = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}


def scalers(logs):
    """Its standard scaler of rewards also shifts them, which changes the task wherever an episode can end."""
    size = float(np.sqrt(np.mean(np.square(logs["rewards"]))))
    return {
        "observation_scaler": d3rlpy.preprocessing.StandardObservationScaler(),
        "reward_scaler": d3rlpy.preprocessing.MultiplyRewardScaler(1 / size),
    }


def dataset_of(logs, n_steps=1):
    picker = d3rlpy.dataset.MultiStepTransitionPicker(n_steps, GAMMA) if n_steps > 1 else None
    return d3rlpy.dataset.MDPDataset(**logs, transition_picker=picker, action_space=d3rlpy.ActionSpace.DISCRETE)


def estimate(logs, fqe_settings, policy_for):
    """Runs DiscreteFQE. `policy_for` makes, from its scaler, what chooses actions for scaled observations."""
    config = d3rlpy.ope.FQEConfig(gamma=GAMMA, **scalers(logs), **fqe_settings)
    dataset = dataset_of(logs)
    config.observation_scaler.fit_with_transition_picker(dataset.episodes, dataset.transition_picker)
    policy = policy_for(config.observation_scaler)
    fqe = d3rlpy.ope.DiscreteFQE(types.SimpleNamespace(impl=policy), config)
    fqe.fit(dataset, UPDATES, UPDATES, **QUIET)
    starts = np.array([episode.observations[0] for episode in dataset.episodes])
    actions = policy.predict_best_action(config.observation_scaler.transform(torch.tensor(starts)))
    return float(fqe.predict_value(starts, actions.numpy()).mean() / config.reward_scaler.multiplier)


def learn(problem, logs, cql_settings, fqe_settings=None):
    started = time.perf_counter()
    n_steps = cql_settings.pop("n_steps", 1)
    encoder = d3rlpy.models.VectorEncoderFactory(use_layer_norm=cql_settings.pop("layer_norm", False))
    cql = d3rlpy.algos.DiscreteCQLConfig(gamma=GAMMA, encoder_factory=encoder, **scalers(logs), **cql_settings).create()
    cql.fit(dataset_of(logs, n_steps), UPDATES, UPDATES, **QUIET)
    result = {"learning_seconds": time.perf_counter() - started}
    if fqe_settings:
        result["estimate"] = estimate(logs, fqe_settings, lambda scaler: cql.impl)
        result["seconds"] = time.perf_counter() - started
    return result | true_returns(problem, cql.predict)


def judge(logs, actions, fqe_settings):
    """Estimates a policy of ours, which is given by its action in each row."""

    def policy_for(scaler):
        scaled = scaler.transform(torch.tensor(logs["observations"])).numpy()
        by_row = {row.tobytes(): action for row, action in zip(scaled, actions, strict=True)}

        def best_actions(batch):  # the zeros that follow an ending are in no row
            return torch.tensor([by_row.get(row.tobytes(), 0) for row in batch.numpy()])

        return types.SimpleNamespace(predict_best_action=best_actions)

    return estimate(logs, fqe_settings, policy_for)


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    d3rlpy.seed(job["seed"])
    arrays = dict(np.load(job["logs"]))
    if "policies" in job:
        print(json.dumps({name: judge(arrays, each, job["fqe"]) for name, each in np.load(job["policies"]).items()}))
    else:
        print(json.dumps(learn(job["problem"], arrays, job["cql"], job.get("fqe"))))
