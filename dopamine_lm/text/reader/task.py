"""The text game whose network is a Reader."""

import inspect

from dopamine_lm.core.task import TaskSettings, register_task
from dopamine_lm.envs.spec import EnvSpec
from dopamine_lm.errors import UserError
from dopamine_lm.networks.q_network import QNetwork
from dopamine_lm.text.reader.network import Reader, ReaderQNetwork
from dopamine_lm.text.reader.states import batch_token_states
from dopamine_lm.text.states import TextState
from dopamine_lm.text.stores import TextStateStore
from dopamine_lm.text.task import TextGameTask


@register_task
class ReaderTask(TextGameTask):
    """Its memory, cache and policy are those of any text game. A cached text has a row for each token."""

    @classmethod
    def accepts(cls, spec: EnvSpec, settings: TaskSettings) -> bool:
        kind = getattr(settings.encoder, "func", settings.encoder)
        if not (inspect.isclass(kind) and issubclass(kind, Reader)):
            return False
        if not super().accepts(spec, settings):
            raise UserError("Reader needs text observations, and DQNAgent.memory = @TextMemory.")
        return True

    def new_network(self) -> QNetwork:
        assert self.settings.encoder is not None
        return ReaderQNetwork(self.settings.encoder, self.settings.head, self.settings.seed)

    def new_store(self) -> TextStateStore:
        return TokenStateStore(self._texts, self._blank_state, self.num_actions)


class TokenStateStore(TextStateStore):
    """Its batches are `TokenStates`."""

    stacked = staticmethod(batch_token_states)
    fewest_actions = 64  # a spare one costs little, and each width is compiled anew

    def bytes_per_observation(self, observation: TextState) -> int:
        """Each step may bring a new text as long as this one's."""
        return super().bytes_per_observation(observation) + observation.observations[0].features.nbytes
