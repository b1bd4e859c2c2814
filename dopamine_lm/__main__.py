"""`python -m dopamine_lm`, which is `dopamine-lm`."""

import sys

from dopamine_lm import cli

sys.exit(cli.main())
