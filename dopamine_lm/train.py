"""`python -m dopamine_lm.train`, which is `dopamine-lm train`."""

import sys
import types

from dopamine_lm import api, cli


class _CallableModule(types.ModuleType):
    __call__ = staticmethod(api.train)


if __name__ == "__main__":
    sys.exit(cli.main(["train", *sys.argv[1:]]))
else:
    # Importing this module puts it in the place of the function `dopamine_lm.train`.
    sys.modules[__name__].__class__ = _CallableModule
