"""Keeps the clients' open episodes, and applies each request exactly once."""

import dataclasses
import itertools
import time
from collections.abc import Sequence
from typing import Any, cast

import cachetools
import numpy as np

from dopamine_lm.core.policy import require_finite
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.lanes import EpisodeResult, checked_step
from dopamine_lm.envs.observations import logged_info
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, described
from dopamine_lm.serving import bounds
from dopamine_lm.serving.actors import Actor
from dopamine_lm.serving.listener import Refusal
from dopamine_lm.serving.protocol import Call, EndEpisode, GetAction, LogAction, StartEpisode
from dopamine_lm.serving.settings import Server

_REMEMBERED_ENDINGS = 10_000


@dataclasses.dataclass(slots=True)
class OpenEpisode:
    actor: Actor
    heard_at: float
    lane: int | None = None  # from its first observation on
    steps: int = 0  # the actions taken
    score: float = 0.0
    newest: Any = None  # the last TimeStep
    action: Any = None  # the answer to that
    digest: int | None = None  # of the last request that took effect
    answer: dict[str, Any] | None = None


class Episodes:
    """`learner` plays the episodes that are trained on, and `player` the others."""

    def __init__(self, spec: EnvSpec, learner: Actor, player: Actor, limits: Server, info_keys: Sequence[str]) -> None:
        self._spec = spec
        self._learner = learner
        self._player = player
        self._limits = limits
        self._info_keys = info_keys
        self.expired = 0
        self._open: dict[str, OpenEpisode] = {}  # the longest silent comes first
        self._ended = cachetools.LRUCache[str, int | None](_REMEMBERED_ENDINGS)  # the digest of the last request
        self._asking: dict[str, Call] = {}  # by episode, the requests that wait for the batch's actions

    def __len__(self) -> int:
        return len(self._open)

    def answer(self, calls: Sequence[Call]) -> None:
        for call in calls:
            if call.request.episode in self._asking:
                self._act()
            try:
                call.answer = self._apply(call)
            except Refusal as refusal:
                call.answer = refusal
            except UserError as error:
                call.answer = Refusal(422, f"{str(error).removesuffix('.')}.")
        self._act()
        silent_since = time.monotonic() - self._limits.episode_timeout
        silent = itertools.takewhile(lambda name: self._open[name].heard_at < silent_since, self._open)
        for name in list(silent):
            self._cut(name)
            self.expired += 1

    def _apply(self, call: Call) -> dict[str, Any] | None:
        request = call.request
        name = request.episode
        if isinstance(request, StartEpisode):
            return self._start(request)
        if name not in self._open:
            if self._ended.get(name) == call.digest:
                return {}
            why = "has ended, expired, was lost when the server stopped, or was never started"
            raise Refusal(410, f"The episode {name!r} is unknown: it {why}. Start a new one.")
        episode = self._open.pop(name)
        self._open[name] = episode  # at the end, as the one that was heard last
        episode.heard_at = time.monotonic()
        if call.digest == episode.digest:
            return episode.answer
        if request.step != episode.steps:
            raise Refusal(409, f"The episode {name!r} is at step {episode.steps}, and this is step {request.step}.")
        step = self._checked(request, episode)
        chosen: Action | None = self._legal(request.action, step) if isinstance(request, LogAction) else None
        if request.observation is not None:
            _encode_texts(episode.actor, step)
        try:  # the agent's memory may still refuse the observation, before replay gets it
            self._observe(name, episode, step)
            if chosen is not None and episode.lane is not None:
                chosen = episode.actor.logged(episode.lane, cast(int | str, chosen))
        except UserError as error:
            raise self._failed(name, error) from None
        episode.digest = call.digest
        episode.action = chosen
        if step.last:
            self._ended[name] = self._open.pop(name).digest
            return {}
        self._asking[name] = call
        return None

    def _start(self, request: StartEpisode) -> dict[str, Any]:
        name = request.episode
        actor = self._learner if request.training_enabled else self._player
        if name in self._ended or (name in self._open and self._open[name].actor is not actor):
            raise Refusal(409, f"The episode {name!r} has been started before. Give each episode a new id.")
        if name not in self._open:
            if len(self._open) >= self._limits.max_episodes:
                raise Refusal(429, f"{len(self._open)} episodes are open, which is the limit, Server.max_episodes.")
            self._open[name] = OpenEpisode(actor, time.monotonic())
        return {}

    def _checked(self, request: GetAction, episode: OpenEpisode) -> TimeStep:
        spec = self._spec
        observation = request.observation
        info: dict[str, Any] = {"action_mask": request.action_mask, "valid_actions": request.valid_actions}
        spec.actions.require_fitting(request.action_mask, request.valid_actions)
        if request.reward and not episode.steps:
            raise UserError("a reward belongs to the action before it, and the episode has taken none")
        bounds.require_learnable("the reward", request.reward)
        bounds.require_short_offer(request.valid_actions or (), self._limits.max_text_length)
        bounds.require_numbers("the action mask", request.action_mask)
        if not isinstance(request, EndEpisode):
            return self._cast(observation, request.reward, False, False, info)
        if request.truncated and (observation is None or not spec.actions.can_value(request.valid_actions)):
            raise UserError("a truncated episode needs its last observation and valid_actions, to value what was cut")
        if observation is None and not episode.steps:
            return TimeStep("", last=True)
        observation = episode.newest.raw_observation if observation is None else observation  # it is never valued
        step = self._cast(observation, request.reward, not request.truncated, request.truncated, info)
        logged = logged_info(request.info, self._info_keys)
        for key, number in logged.items():
            bounds.require_learnable(f"info[{key!r}]", number)
        return step._replace(info=logged)

    def _cast(self, observation: Any, reward: float, terminated: bool, truncated: bool, info: Any) -> TimeStep:
        bounds.require_numbered_entries(self._spec, observation)
        step = checked_step(self._spec, (observation, reward, terminated, truncated, info))
        bounds.require_bounded("the observation", step.observation, self._limits.max_text_length)
        return step

    def _legal(self, action: Any, step: TimeStep) -> int | str:
        if self._spec.num_actions:
            bounds.require_numbers("the action", action)
        ours = self._spec.actions.from_env(action, step)
        if isinstance(ours, str):
            bounds.require_short("the action", ours, self._limits.max_text_length)
        return ours

    def _observe(self, name: str, episode: OpenEpisode, step: TimeStep) -> None:
        episode.newest = step
        episode.score += step.reward
        if episode.lane is not None:
            episode.actor.observe(episode.lane, episode.action, step)
            if step.last:
                episode.actor.end(episode.lane, EpisodeResult(episode.score, episode.steps, step.info))
        elif not step.last:
            episode.lane = episode.actor.begin(name, step)

    def _act(self) -> None:
        for actor in dict.fromkeys([self._learner, self._player]):
            if names := [name for name in self._asking if self._open[name].actor is actor]:
                self._act_in(actor, names)
                self._asking = {name: call for name, call in self._asking.items() if name not in names}

    def _act_in(self, actor: Actor, names: list[str]) -> None:
        episodes = [self._open[name] for name in names]
        acts_anyway = actor.task.policy.acts_on_every_step  # a recurrent state moves on through logged actions too
        lanes: list[Any] = [each.lane for each in episodes if each.action is None or acts_anyway]
        try:
            actions = dict(zip(lanes, actor.act(lanes), strict=True)) if lanes else {}
        except UserError as error:
            if actor is not self._player:
                _require_sound(actor)
            if len(names) == 1:
                self._asking[names[0]].answer = self._failed(names[0], error)
            else:
                for name in names:  # one client's overflow must not fail the others
                    self._act_in(actor, [name])
            return
        for name, episode in zip(names, episodes, strict=True):
            episode.action = actions[episode.lane] if episode.action is None else episode.action
            action = self._spec.actions.to_env(episode.action, episode.newest)
            episode.answer = {"action": action.tolist() if isinstance(action, np.ndarray) else action}
            episode.steps += 1
            self._asking[name].answer = episode.answer

    def _failed(self, name: str, error: UserError) -> Refusal:
        self._cut(name)
        return Refusal(422, f"{str(error).removesuffix('.')}. The episode has been cut.")

    def _cut(self, name: str) -> None:
        episode = self._open.pop(name)
        self._ended[name] = None
        if episode.lane is not None:
            episode.actor.cut(episode.lane)


def _encode_texts(actor: Actor, step: TimeStep) -> None:
    """Fills the cache before the episode changes, so a text that the encoder cannot read is an ordinary refusal."""
    try:
        actor.memories.expect([step])
    except UserError:
        raise
    except Exception as error:  # a user's own encoder can raise anything
        raise UserError(f"the encoder cannot read this request's texts ({described(error)})") from None


def _require_sound(actor: Actor) -> None:
    """A network that overflows on a blank state too has diverged. No client is at fault, and the run stops."""
    require_finite(np.asarray(actor.task.network(actor.task.example_states()).q_values))
