"""The checks of a run that writes."""

import functools
from collections.abc import Callable

from dopamine_lm.core.health import FEWEST_EPISODES, Check, Evidence, Returns, common_return, equal_returns

_NEARLY_ALL = 0.9


def checks_of_prompts() -> list[Check]:
    checks = _checks("completions", _equal_rewards, gentler="a higher Lora.kl_weight or lower Decoding.beta")
    return [*checks, Check("tools", _unused_tools)]


def checks_of_dialogues() -> list[Check]:
    equal = functools.partial(equal_returns, exploration="Decoding.temperature")
    return _checks("replies", equal, gentler="a lower AdvantageWeightedLoss.beta or Decoding.beta")


def _checks(texts: str, equal: Callable[[Evidence], str | None], gentler: str) -> list[Check]:
    fallen = functools.partial(_fallen, gentler=gentler)
    cut = functools.partial(_cut, texts=texts, equal=equal)
    empty = functools.partial(_empty, texts=texts)
    return [Check("fallen", fallen), Check("equal", equal), Check("cut", cut), Check("empty", empty)]


def _equal_rewards(run: Evidence) -> str | None:
    episodes, value = common_return(run)
    if value is None:
        return None
    return (
        f"All {episodes:,} completions have had the same reward, {value:.5g}, so there is nothing to learn from: "
        "read samples.jsonl, and try partial credit, easier prompts or a higher Decoding.max_new_tokens."
    )


def _unused_tools(run: Evidence) -> str | None:
    """A model that has learned to do without its tools is no fault."""
    if any("train_tool_calls" not in row or row.get("train_tool_error_share", 1) < 1 for row in run.rows):
        return None
    return (
        "No call of a tool has succeeded, and the model explores only by sampling: read samples.jsonl, and first clone "
        "some logs in which the tools are used."
    )


def _is_below_untuned(run: Evidence) -> bool:
    """A language model begins with a good policy and has no reason to dip, so one evaluation is enough."""
    untuned = Returns.of(run.rows[-1], "untuned")
    now = Returns.of(run.rows[-1], "eval")
    return bool(untuned and now and now.is_below(untuned))


def _fallen(run: Evidence, gentler: str) -> str | None:
    if not _is_below_untuned(run):
        return None
    last = run.rows[-1]
    kl = f", at a KL of {last['eval_kl']:.3g}" if last.get("eval_kl") else ""
    return (
        f"The evaluation's return has fallen to {last['eval_return']:.5g} from the untuned model's "
        f"{last['untuned_return']:.5g}{kl}: read samples.jsonl, and try a lower learning rate, or {gentler}."
    )


def _empty(run: Evidence, texts: str) -> str | None:
    share = run.rows[-1].get("train_empty_share")
    if share is None or share <= 0.5:
        return None
    return f"{share:.0%} of the {texts} are empty: read samples.jsonl, and check that writing nothing does not pay."


def _cut(run: Evidence, texts: str, equal: Callable[[Evidence], str | None]) -> str | None:
    """A base model never ends its text, and a short answer may come before the cut. So a cut alone is no fault."""
    last = run.rows[-1]
    phase = "train" if last.get("eval_cut_share") is None else "eval"
    share = last.get(f"{phase}_cut_share")
    if share is None or share < _NEARLY_ALL or last[f"{phase}_episodes"] < FEWEST_EPISODES:
        return None
    seen = f"{share:.0%} of the {texts} are cut at Decoding.max_new_tokens"
    at_first = last.get("untuned_cut_share") if phase == "eval" else run.rows[0].get("train_cut_share")
    if at_first is not None and at_first <= 0.5:
        return (
            f"{seen}, where {at_first:.0%} were at first: raise that limit, or give less reward to a text that is cut."
        )
    untuned = Returns.of(last, "untuned")
    latest = [returns for each in ("train", "eval") if (returns := Returns.of(last, each))]
    if not (untuned and latest and run.has_had_time):
        return None
    if _is_below_untuned(run) or equal(run):  # those say better why the return has not risen
        return None
    if any(returns.mean - untuned.mean > returns.standard_error(untuned) for returns in latest):
        return None
    return (
        f"{seen}, and the return has not risen above the untuned model's {untuned.mean:.5g}: "
        "raise that limit if the reward needs a finished text, or set Decoding.stop_strings."
    )
