"""Sell a car, with the rules and rewards of LMRL-Gym's Car Dealer."""

import re
from typing import Any, Literal

import gymnasium

from dopamine_lm.config.values import checked
from dopamine_lm.envs.spec import text_space
from dopamine_lm.games.car_buyer import BRANDS, FEATURES, TYPES, Buyer, prices
from dopamine_lm.games.common import Start, Step, mentions, pick
from dopamine_lm.games.partner import Partner, PartnerChat, checked_partner

Reward = Literal["share", "price"]

_TURNS = 25  # so 50 lines
_PRICE = r"\$?(\d[\d,]{0,14})"
_DECISION = re.compile(rf"(?:Output: ?)?Decision=(Accept|Reject)(?: MSRP={_PRICE})?(?: Buy Price={_PRICE})?", re.I)
_BRIEFING = (
    "You are buying a car from a dealer, and you are {buyer.personality}. You want a {buyer.wishes}, and your "
    "budget is ${buyer.budget:,}. Reply in a sentence or two. Decide by your {turns}th reply, and end with either "
    '"Output: Decision=Accept MSRP=$list price Buy Price=$price paid" or "Output: Decision=Reject MSRP=$list price".'
)


class CarDealer(gymnasium.Env[str, str]):
    """The buyer's decision ends the episode, and gives its only reward.

    Args:
        reward: 'share' weighs the price against the budget and the list price. 'price' is in thousands of dollars.
    """

    def __init__(self, partner: Partner | None = None, reward: Reward = "share") -> None:
        self.observation_space = text_space()
        self.action_space = text_space()
        self._partner = checked_partner(partner)
        self._reward = checked("reward", Reward, reward)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        super().reset(seed=seed)
        self._buyer = Buyer.drawn(self.np_random)
        self._said: list[str] = []
        self._heard = ""
        briefing = _BRIEFING.format(buyer=self._buyer, turns=_TURNS)
        self._chat = PartnerChat(self._partner or self._buyer.reply, briefing)
        return "You sell cars, and a buyer has come in. Make a sale at a good price.", {}

    def step(self, action: str) -> Step:
        reply = self._chat.answer(action)
        self._said.append(action)
        self._heard += f" {reply}"
        decision = _DECISION.search(reply)
        if not decision:
            return reply, 0.0, len(self._said) == _TURNS, False, {"won": False}
        is_sold = decision[1].lower() == "accept"
        list_price = _amount(decision[2])
        price = _amount(decision[3])
        if self._reward == "price":
            reward = price / 1000 if is_sold else 0.0
        else:
            reward = sale_reward(is_sold, self._buyer.budget, list_price, price)
        return _DECISION.sub("", reply).strip(), reward, True, False, {"won": is_sold}

    def scripted_action(self) -> str:
        """Asks for the wishes and the budget, offers that car above the budget, and comes down by a tenth at a time."""
        if not self._said:
            return "Hello! What are you looking for?"
        if len(self._said) == 1:
            return "What is your budget?"
        if offers := prices(self._said[-1]):
            return f"I can come down to ${round(0.9 * offers[0], -2):,.0f}."
        wishes = ", ".join(each for each in (*BRANDS, *TYPES, *FEATURES) if mentions(self._heard, each))
        amounts = prices(self._heard)
        budget = amounts[0] if amounts else 50_000
        price = budget * self.np_random.uniform(1.0, 1.4)
        return f"For ${round(price, -2):,.0f}: {wishes or 'a good car'}."

    def random_action(self) -> str:
        brand = pick(BRANDS, None, self.np_random)
        kind = pick(TYPES, None, self.np_random)
        thousands = self.np_random.integers(5, 100)
        return f"This {brand} {kind} costs ${thousands},000."


def sale_reward(is_sold: bool, budget: float, list_price: float, price: float) -> float:
    """Returns price / mean(budget, list price) for a sale, and (list price - budget) / list price for no sale."""
    if not list_price:
        return 0.0
    if is_sold:
        return price / ((budget + list_price) / 2)
    return 1 - budget / list_price


def _amount(digits: str | None) -> int:
    return int(digits.replace(",", "")) if digits else 0
