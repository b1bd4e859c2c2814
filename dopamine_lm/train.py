"""Makes `python -m dopamine_lm.train` do the same as `dopamine-lm train`."""

import sys
import types

from dopamine_lm import api, cli


class _CallableModule(types.ModuleType):
    __call__ = staticmethod(api.train)


if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
else:
    # Importing this module shadows the function `dopamine_lm.train`, so the module must be callable in its place.
    sys.modules[__name__].__class__ = _CallableModule
