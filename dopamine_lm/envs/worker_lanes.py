"""Lanes that are shared out among workers. Each worker has ordinary `Lanes`, so the steps are the same to the bit."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import gymnasium

from dopamine_lm.context import set_to
from dopamine_lm.envs.actions import Action, plain
from dopamine_lm.envs.atari import StepResult
from dopamine_lm.envs.factory import Purpose, purpose
from dopamine_lm.envs.lanes import Episode, Lanes
from dopamine_lm.envs.spec import EnvSpec, env_name, stored_spec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import EnvironmentCrash
from dopamine_lm.utils.seeding import run_seed, seeded
from dopamine_lm.workers.host import Host
from dopamine_lm.workers.pool import Worker, shares
from dopamine_lm.workers.shipping import Shipment

Item = TypeVar("Item")


class WorkerLanes(Lanes):
    """Steps its lanes in workers, and replays their episodes if one dies.

    This process keeps one environment, for its spaces, and each episode's seed and actions.
    """

    def __init__(
        self,
        workers: list[Worker],
        create_env: Callable[[], gymnasium.Env],
        count: int,
        max_steps_per_episode: int,
        first: gymnasium.Env | None = None,
        spec: EnvSpec | None = None,
    ) -> None:
        super().__init__(create_env, 1, max_steps_per_episode, first, spec)
        self.episodes = [Episode(seed=0) for _ in range(count)]
        self._shares = dict(zip(workers, shares(count, len(workers)), strict=False))
        self._purpose = purpose.get()  # which also tells a worker's two sets of lanes apart
        # The program may have registered the environment itself.
        registration = gymnasium.registry.get(env_name(self.env))
        shipment = Shipment((create_env, registration), "The environment")
        self._recipe = (shipment, run_seed.get(), self.spec, max_steps_per_episode)
        self._ask(_build, {worker: (share, *self._recipe) for worker, share in self._shares.items()})
        for worker in self._shares:
            worker.rebuilders.append(functools.partial(self._rebuild, worker))

    def reset(self, lane: int, seed: int) -> TimeStep:
        return self.reset_each({lane: seed})[lane]

    def reset_each(self, seeds: Mapping[int, int]) -> dict[int, TimeStep]:
        firsts = self._each(_reset, seeds)
        for lane, seed in seeds.items():
            self.episodes[lane] = Episode(seed)
        self.newest |= firsts
        return firsts

    def step(self, actions: Sequence[Action | None]) -> dict[int, TimeStep]:
        taken = {lane: plain(action) for lane, action in enumerate(actions) if action is not None}
        steps = self._each(_step, taken)
        for lane, step in steps.items():
            self.episodes[lane].actions.append(taken[lane])
            self.episodes[lane].score += step.reward
        self.newest |= steps
        self.steps += len(steps)
        return steps

    def close(self) -> None:
        is_failing = sys.exception() is not None
        try:
            for worker in self._shares:
                worker.rebuilders.clear()
            self._ask(_close, {worker: () for worker in self._shares if not worker.is_busy})
        except EnvironmentCrash:
            if not is_failing:
                raise
        finally:
            super().close()

    def _each(self, function: Callable[..., dict[int, TimeStep]], by_lane: Mapping[int, object]) -> dict[int, TimeStep]:
        """Sends each lane's seed or action to its worker, which numbers its own lanes from 0."""
        arguments = {}
        for worker, share in self._shares.items():
            own = {lane - share.start: by_lane[lane] for lane in share if lane in by_lane}
            if own:
                arguments[worker] = (self.steps, own)
        steps = {}
        for worker, own_steps in self._ask(function, arguments).items():
            for own_lane, step in own_steps.items():
                steps[self._shares[worker][own_lane]] = step
        return steps

    def _ask(self, function: Callable[..., Item], arguments: Mapping[Worker, tuple[object, ...]]) -> dict[Worker, Item]:
        """Runs a function in several workers at once, each with its own arguments, and returns their results."""
        for worker, own in arguments.items():
            worker.start(function, self._purpose, *own)
        return {worker: worker.finish(self._doing(worker)) for worker in arguments}

    def _doing(self, worker: Worker) -> str:
        share = self._shares[worker]
        return f"running lanes {share.start} to {share.stop - 1} of {self._names[0]}"

    def _rebuild(self, worker: Worker) -> None:
        share = self._shares[worker]
        self._ask(_build, {worker: (share, *self._recipe)})
        playing = [lane for lane in share if lane in self.newest and not self.newest[lane].last]
        episodes = {lane - share.start: self.episodes[lane] for lane in playing}
        replayed = self._ask(_play_again, {worker: (episodes,)})[worker]
        expected = [self.newest[lane].fingerprint() for lane in playing]
        if replayed != expected:
            raise EnvironmentCrash(
                f"{worker.name} died while {self._doing(worker)}. Their episodes cannot be replayed, because the seed "
                "does not determine the environment. The same command continues from the last checkpoint."
            )


class _ReportingLanes(Lanes):
    """A worker's lanes. They report each call of an environment, because the time limit is for one call."""

    def __init__(
        self, host: Host, create_env: Callable[[], gymnasium.Env], count: int, max_steps: int, spec: EnvSpec
    ) -> None:
        self._host = host

        def create_and_report() -> gymnasium.Env:
            env = create_env()
            host.report_progress()
            return env

        super().__init__(create_and_report, count, max_steps, spec=spec)

    def close(self) -> None:
        self._closables = self._reporting(self._closables)
        super().close()

    def _checked(self, lane: int, outcome: StepResult) -> TimeStep:
        """Follows every reset and every step, in a replay too."""
        self._host.report_progress()
        return super()._checked(lane, outcome)

    def _reporting(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            self._host.report_progress()


def _build(
    host: Host, key: Purpose, share: range, shipment: Shipment, seed: int, spec: EnvSpec, max_steps: int
) -> None:
    create_env, registration = shipment.unpack()
    if registration:
        gymnasium.registry.setdefault(registration.id, registration)
    with shipment.building(), set_to(purpose, key), set_to(stored_spec, spec), seeded(seed):
        host.objects[key] = _ReportingLanes(host, create_env, len(share), max_steps, spec)
    host.objects[key].first_lane = share.start


def _reset(host: Host, key: Purpose, steps: int, seeds: dict[int, int]) -> dict[int, TimeStep]:
    host.objects[key].steps = steps
    return host.objects[key].reset_each(seeds)


def _step(host: Host, key: Purpose, steps: int, actions: dict[int, int | str]) -> dict[int, TimeStep]:
    lanes = host.objects[key]
    lanes.steps = steps + lanes.first_lane
    return lanes.step([actions.get(lane) for lane in range(len(lanes))])


def _play_again(host: Host, key: Purpose, episodes: dict[int, Episode]) -> list[str] | None:
    lanes = host.objects[key]
    if not lanes.play_again(episodes):
        return None
    return [lanes.newest[lane].fingerprint() for lane in episodes]


def _close(host: Host, key: Purpose) -> None:
    if key in host.objects:
        host.objects.pop(key).close()
