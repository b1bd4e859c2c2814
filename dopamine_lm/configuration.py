"""The gin files and bindings of one command. They are read once, where the command begins."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from dopamine_lm.compat.recognition import without_dopamines_imports
from dopamine_lm.compat.translation import in_our_names
from dopamine_lm.config import state, statements, user_code
from dopamine_lm.config.binding import replace_config, run_imports, wrapper_names
from dopamine_lm.config.statements import Bindings, Files, Import, Statement
from dopamine_lm.config.values import Count, checked
from dopamine_lm.context import set_to
from dopamine_lm.plugins import load_plugins
from dopamine_lm.utils.backend import require_eager_tensorflow


@dataclasses.dataclass(frozen=True)
class Config:
    given: Sequence[Statement] = ()
    trust_code: bool = False  # whether a run's own config.gin may import modules

    @classmethod
    def read(cls, gin_files: Files = (), gin_bindings: Bindings = (), trust_code: bool = False) -> "Config":
        return cls(statements.read(gin_files, gin_bindings), trust_code)

    def binding(self, name: str, value: object) -> "Config":
        """Returns a copy that also binds this literal, unless it is None."""
        added = [] if value is None else statements.read_binding(f"{name} = {value!r}")
        return dataclasses.replace(self, given=[*self.given, *added])

    def seeded(self, seed: int | None) -> "Config":
        return self.binding("Runner.seed", checked("seed", Count | None, seed))

    def install(self, stored: Sequence[Statement] = ()) -> None:
        """Makes a run's stored statements, and then the given ones, gin's whole configuration."""
        require_eager_tensorflow()
        load_plugins()
        run_imports(without_dopamines_imports(self.given), stored)
        replace_config(in_our_names(self.given, stored), stored)

    @contextlib.contextmanager
    def in_force(self, stored: Sequence[Statement] = ()) -> Iterator[None]:
        """Installs it for a block, and then gives the caller's own configuration back."""
        named = {each.module if isinstance(each, Import) else str(each.value).rpartition(":")[0] for each in self.given}
        named |= {name.rpartition(".")[0] for name in wrapper_names(self.given)}
        allowed = frozenset(named) if stored and not self.trust_code else None
        with state.isolated(), set_to(user_code.only_modules, allowed):
            self.install(stored)
            yield
