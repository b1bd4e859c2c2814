"""Keeps the clients' open episodes, and applies each request exactly once."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, cast

import cachetools
import numpy as np

from dopamine_lm.core.policy import require_finite
from dopamine_lm.envs.actions import Action
from dopamine_lm.envs.lanes import EpisodeResult, checked_step
from dopamine_lm.envs.observations import logged_info
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.envs.time_step import TimeStep
from dopamine_lm.errors import UserError, WarnOnce, described
from dopamine_lm.serving import bounds, chat_answers
from dopamine_lm.serving.actors import Actor
from dopamine_lm.serving.chat_answers import Written
from dopamine_lm.serving.chat_requests import ChatTurn
from dopamine_lm.serving.listener import Refusal
from dopamine_lm.serving.protocol import Call, EndEpisode, GetAction, LogAction, LogReturns, StartEpisode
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
    is_chat: bool = False  # whether its turns come through OpenAI's API
    reward: float = 0.0  # of a chat's latest turn, so far
    rewards_logged: int = 0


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
        self._warn_once = WarnOnce()
        self._asking: dict[str, Call] = {}  # by episode, the requests that wait for the batch's actions

    def __len__(self) -> int:
        return len(self._open)

    def answer(self, calls: Sequence[Call]) -> None:
        for call in calls:
            if call.request.episode in self._asking:
                self._act()
            if call.request.episode is not None:
                with _refusing(call):
                    call.answer = self._apply(call)
        self._act()
        self._answer_outside_episodes([call for call in calls if call.request.episode is None])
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
        is_new = isinstance(request, ChatTurn) and request.is_first_try
        if call.digest == episode.digest and not is_new:
            return episode.answer
        if isinstance(request, LogReturns):
            _add_reward(request, episode)
            episode.digest = call.digest
            episode.answer = {}
            return episode.answer
        step = self._next_step(request, episode)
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
        episode.is_chat = isinstance(request, ChatTurn)
        episode.reward = 0.0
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

    def _next_step(self, request: GetAction | ChatTurn, episode: OpenEpisode) -> TimeStep:
        name = request.episode
        if isinstance(request, EndEpisode) and episode.is_chat:  # if it was cut, its last request stands for the next
            ending = {"observation": episode.newest.raw_observation, "reward": episode.reward + request.reward}
            return self._checked(request.model_copy(update=ending), episode)
        if episode.steps and episode.is_chat != isinstance(request, ChatTurn):
            raise UserError(f"the episode {name!r} takes either chat completions or get_action, and has had the other")
        if isinstance(request, ChatTurn):
            if request.sampling.temperature == 0 and episode.actor is not self._player:
                self._warn_once("A client asks for temperature 0 in training, so its episodes never explore.")
            return self._chat_step(request, episode.reward)
        if request.step != episode.steps:
            raise Refusal(409, f"The episode {name!r} is at step {episode.steps}, and this is step {request.step}.")
        return self._checked(request, episode)

    def _chat_step(self, turn: ChatTurn, reward: float) -> TimeStep:
        return self._cast(turn.observation, reward, False, False, {"sampling": turn.sampling})

    def _answer_outside_episodes(self, calls: list[Call]) -> None:
        player = self._player
        by_lane = {}
        for call in calls:
            with _refusing(call):
                by_lane[player.begin("", self._chat_step(call.request, 0.0))] = call
        try:
            replies = player.act(list(by_lane)) if by_lane else []
            for call, reply in zip(by_lane.values(), replies, strict=True):
                call.answer = chat_answers.completion(call.request, cast(Written, reply), player.task.chat_model)
        except UserError as error:
            for call in by_lane.values():
                call.answer = Refusal(422, str(error))
        for lane in by_lane:
            player.cut(lane)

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
        if self._spec.layout["kind"] == "text" and not isinstance(step.observation, str):
            bounds.require_short_chat(step.observation, self._limits.max_text_length)
        else:
            bounds.require_bounded("the observation", step.observation, self._limits.max_text_length)
        return step

    def _legal(self, action: Any, step: TimeStep) -> int | str:
        if self._spec.num_actions and not self._spec.action_names:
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
            episode.answer = self._worded(episode, self._asking[name])
            episode.steps += 1
            self._asking[name].answer = episode.answer

    def _worded(self, episode: OpenEpisode, call: Call) -> dict[str, Any]:
        if episode.is_chat:
            return chat_answers.completion(call.request, episode.action, episode.actor.task.chat_model)
        action = self._spec.actions.to_env(episode.action, episode.newest)
        return {"action": action.tolist() if isinstance(action, np.ndarray) else action}

    def _failed(self, name: str, error: UserError) -> Refusal:
        self._cut(name)
        return Refusal(422, f"{str(error).removesuffix('.')}. The episode has been cut.")

    def _cut(self, name: str) -> None:
        episode = self._open.pop(name)
        self._ended[name] = None
        if episode.lane is not None:
            episode.actor.cut(episode.lane)


@contextlib.contextmanager
def _refusing(call: Call) -> Iterator[None]:
    """Answers the call with any refusal that the block raises."""
    try:
        yield
    except Refusal as refusal:
        call.answer = refusal
    except UserError as error:
        call.answer = Refusal(422, f"{str(error).removesuffix('.')}.")


def _add_reward(request: LogReturns, episode: OpenEpisode) -> None:
    if not episode.steps:
        raise UserError("a reward belongs to the action before it, and the episode has taken none")
    if not episode.is_chat:
        raise UserError("log_returns is for a chat. Send this episode's reward with its next observation")
    if request.number != episode.rewards_logged:
        raise Refusal(
            409, f"The episode has had {episode.rewards_logged} rewards, and this has number {request.number}."
        )
    bounds.require_learnable("the sum of this turn's rewards", episode.reward + request.reward)
    episode.reward += request.reward
    episode.rewards_logged += 1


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
