"""A client of `dopamine-lm serve`, with the methods of RLlib's PolicyClient. It imports no TensorFlow."""

import contextlib
import dataclasses
import http.client
import json
import numbers
import os
import re
import string
import threading
import time
import urllib.parse
import uuid
from collections.abc import Mapping
from typing import Any

import numpy as np

from dopamine_lm.envs.observations import checked_reward
from dopamine_lm.errors import UserError
from dopamine_lm.serving.bounds import require_learnable
from dopamine_lm.serving.listener import TOKEN_VARIABLE

_SECONDS_BETWEEN_TRIES = 0.2


@dataclasses.dataclass
class _Progress:
    step: int = 0
    reward: float = 0.0  # since the last action. It travels with the next observation.
    rewards_logged: int = 0  # in a chat, where each is sent at once
    info: dict[str, float] = dataclasses.field(default_factory=dict)


class PolicyClient:
    """A refused request raises ValueError. Threads may share a client, but not an episode.

    Args:
        token: by default the variable DOPAMINE_LM_TOKEN.
        timeout: the seconds for which a request is sent again, before it raises ConnectionError.
    """

    class EpisodeGone(UserError):
        """The episode has expired, or the server was restarted. Start a new one."""

    def __init__(self, address: str, token: str | None = None, timeout: float = 120.0) -> None:
        self._url = urllib.parse.urlsplit(address)
        self._timeout = timeout
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise UserError(f"The address must be a URL such as http://127.0.0.1:9900, not {address!r}.")
        self._headers = {"Content-Type": "application/json"}
        if token := token or os.environ.get(TOKEN_VARIABLE):
            self._headers["Authorization"] = f"Bearer {_checked_token(token)}"
        self._episodes: dict[str, _Progress] = {}
        self._local = threading.local()

    def start_episode(self, episode_id: str | None = None, training_enabled: bool = True) -> str:
        """Without `training_enabled`, the episode is an evaluation, and is not learned from."""
        episode = uuid.uuid4().hex if episode_id is None else episode_id
        if episode in self._episodes:  # the server would take it for the first request, sent again
            raise UserError(f"The episode {episode!r} has been started before. Give each episode a new id.")
        self._post("start_episode", {"episode": episode, "training_enabled": training_enabled})
        self._episodes[episode] = _Progress()
        return episode

    def get_action(self, episode_id: str, observation: Any, action_mask: Any = None, valid_actions: Any = None) -> Any:
        action = self._step("get_action", episode_id, observation, action_mask, valid_actions)["action"]
        return np.array(action) if isinstance(action, list) else action

    def log_action(
        self, episode_id: str, observation: Any, action: Any, action_mask: Any = None, valid_actions: Any = None
    ) -> None:
        """Records a choice that the client made itself."""
        self._step("log_action", episode_id, observation, action_mask, valid_actions, action=action)

    def log_returns(self, episode_id: str, reward: Any, info: Mapping[str, Any] | None = None) -> None:
        """Adds to the reward of the last action, or of a chat's latest turn. A call that is refused adds nothing.

        Args:
            info: its numbers are for Runner.log_info_keys. As in RLlib, the episode keeps the last that is not empty.
        """
        progress = self._progress(episode_id)
        reward = checked_reward(reward)
        if not isinstance(info, Mapping | None):
            raise UserError(f"info must be a dict, and is of type {type(info).__name__}. end_episode ends an episode.")
        require_learnable("the sum of this action's rewards", progress.reward + reward)
        if progress.step:
            progress.reward += reward
        elif reward:  # this client has asked for no action, so the turns are a chat's, if there are any
            self._post("log_returns", {"episode": episode_id, "number": progress.rewards_logged, "reward": reward})
            progress.rewards_logged += 1
        if info:
            numeric = {str(key): float(each) for key, each in info.items() if isinstance(each, numbers.Real | np.bool_)}
            progress.info = {key: number for key, number in numeric.items() if np.isfinite(number)}

    def end_episode(
        self,
        episode_id: str,
        observation: Any = None,
        truncated: bool = False,
        action_mask: Any = None,
        valid_actions: Any = None,
    ) -> None:
        """With `truncated`, the episode was cut, as by a time limit, and is valued from its last observation."""
        ending = {"truncated": bool(truncated), "info": self._progress(episode_id).info}
        self._step("end_episode", episode_id, observation, action_mask, valid_actions, **ending)
        del self._episodes[episode_id]

    def _progress(self, episode: str) -> _Progress:
        if episode not in self._episodes:
            raise self.EpisodeGone(
                f"The episode {episode!r} is unknown: it has ended, or this client did not start it."
            )
        return self._episodes[episode]

    def _step(self, route: str, episode: str, observation: Any, mask: Any, valid_actions: Any, **more: Any) -> Any:
        progress = self._progress(episode)
        body = {"episode": episode, "step": progress.step, "observation": observation, "reward": progress.reward}
        offer = {"action_mask": mask, "valid_actions": valid_actions}
        body |= {name: each for name, each in offer.items() if each is not None}
        answer = self._post(route, body | more)
        progress.step += 1
        progress.reward = 0.0
        return answer

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        encoded = json.dumps(body, default=_plain, separators=(",", ":")).encode()
        status, content = self._exchange("POST", route, encoded)
        if status == 200:
            return json.loads(content)
        message = content.decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = json.loads(content)["error"]
        if status == 410:
            self._episodes.pop(body["episode"], None)
            raise self.EpisodeGone(message)
        raise UserError(f"{status}: {message}")

    def _exchange(self, method: str, route: str, body: bytes) -> tuple[int, bytes]:
        """Sends the same bytes until they are answered. The server applies them once."""
        connection = self._connection()
        path = urllib.parse.quote(f"{self._url.path.rstrip('/')}/{route}", safe=string.punctuation)
        deadline = time.monotonic() + self._timeout
        pause = 0.0  # the first failure is usually an idle connection that the server has closed
        while True:
            try:
                # A server that refuses a large body may close the connection before it has all been sent.
                with contextlib.suppress(BrokenPipeError):
                    connection.request(method, path, body, self._headers)
                with connection.getresponse() as response:
                    content = response.read()
                if response.status != 503:
                    return response.status, content
                fault = "it is stopping, or has too many connections"
            except (OSError, http.client.HTTPException) as error:
                fault = repr(error)
            connection.close()
            if time.monotonic() > deadline:
                raise ConnectionError(f"{self._url.geturl()} has not answered for {self._timeout:g} s: {fault}")
            time.sleep(pause)
            pause = _SECONDS_BETWEEN_TRIES

    def _connection(self) -> http.client.HTTPConnection:
        """Returns this thread's connection, which opens again by itself after it is closed."""
        if not hasattr(self._local, "connection"):
            kind = http.client.HTTPSConnection if self._url.scheme == "https" else http.client.HTTPConnection
            self._local.connection = kind(self._url.netloc, timeout=self._timeout)
        return self._local.connection


def _checked_token(token: Any) -> str:
    if token in ("local", "remote"):
        raise UserError(
            f"The second argument is the server's token, and {token!r} is RLlib's inference_mode. "
            "Leave it out: the server always chooses the actions."
        )
    if not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token.strip())):
        raise UserError("The token must be a string of ASCII characters, without spaces.")
    return token.strip()


def _plain(value: Any) -> Any:
    """Returns an array, tensor or number of any dtype as JSON's lists and numbers."""
    if isinstance(value, set | frozenset):
        return list(value)
    array = np.asarray(value)
    if array.dtype.kind in "biuU" or (array.ndim and array.dtype == object):
        return array.tolist()
    return array.astype(float).tolist()
