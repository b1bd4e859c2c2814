"""The checks of a run on logs."""

import functools
import statistics
from collections.abc import Sequence

import numpy as np

from dopamine_lm.core.health import Check, Evidence, Returns, curve_of, diverged, stays_far_below
from dopamine_lm.offline.estimation import distrust


def checks_of_logs(logged_returns: Sequence[float]) -> list[Check]:
    """With `logged_returns`, the policy is expected to come near them."""
    checks = [
        Check("diverged", functools.partial(diverged, remedy="offline/cloning.gin, which never bootstraps")),
        Check("equal", _equal_in_data),
        Check("unsupported", _unsupported),
    ]
    if logged_returns:
        logged = Returns(len(logged_returns), statistics.fmean(logged_returns), float(np.std(logged_returns)))
        checks.append(Check("fallen", functools.partial(below_logs, logged=logged)))
    return checks


def below_logs(run: Evidence, logged: Returns) -> str | None:
    if not run.has_ended and 2 * run.rows[-1]["steps"] < run.planned_steps:  # it dips while values spread backwards
        return None
    curve = curve_of(run.rows, "eval")
    if not stays_far_below(curve, logged, run.has_ended):
        return None
    return (
        f"The policy's return, {curve[-1].mean:.5g}, is far below its data set's {logged.mean:.5g}: "
        "check that the environment is the one that was logged, and try offline/cloning.gin or a higher cql_weight."
    )


def _unsupported(run: Evidence) -> str | None:
    support = run.rows[-1].get("eval_support")
    return distrust(support) if run.has_ended and support is not None else None


def _equal_in_data(run: Evidence) -> str | None:
    if run.values is None or run.values[0] != run.values[1]:
        return None
    return (
        f"Every reward in the data set is {run.values[0]:.5g}, so no action looks better than another: "
        "check the rewards, or imitate the data with CloningLoss or SupervisedLoss."
    )
