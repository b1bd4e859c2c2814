"""Car Dealer's buyer: who they are, and how the scripted one bargains."""

import re
from typing import NamedTuple

import numpy as np

from dopamine_lm.games.common import mentions, pick, words

# The kinds of buyer are LMRL-Gym's. A personality sets how many prices the scripted one turns down before leaving.
PATIENCE = {
    **dict.fromkeys(("abusive", "angry", "toxic"), 2),
    **dict.fromkeys(("insulting", "rude", "sarcastic", "uncommunicative"), 3),
    **dict.fromkeys(("polite", "respectful", "talkative"), 5),
}
BUDGETS = (10_000, 30_000, 50_000, 70_000, 90_000)
BRANDS = (
    "Audi",
    "BMW",
    "Ford",
    "Honda",
    "Hyundai",
    "Lexus",
    "Mazda",
    "Mercedes-Benz",
    "Porsche",
    "Subaru",
    "Tesla",
    "Toyota",
    "Volkswagen",
)
TYPES = ("convertible", "electric", "luxury", "sedan", "SUV", "truck")
FEATURES = (
    "Apple CarPlay",
    "backup camera",
    "blind spot monitoring",
    "heated seats",
    "leather seats",
    "navigation system",
    "sunroof",
    "third-row seating",
)

_AMOUNT = re.compile(r"(?<![\w.,])(\$ ?)?(\d{1,3}(?:,\d{3}){1,2}|\d{1,9})(\.\d{1,2})?(?!,?\d) ?([a-z]*)")
_TURNS_PER_PATIENCE = 3


class Buyer(NamedTuple):
    """A customer, with the car that they want and what they can spend."""

    personality: str
    budget: int
    brand: str
    kind: str
    features: tuple[str, ...]

    @classmethod
    def drawn(cls, rng: np.random.Generator) -> "Buyer":
        num_features = rng.integers(1, 5)
        features = tuple(rng.choice(FEATURES, num_features, replace=False).tolist())
        personality = pick(list(PATIENCE), None, rng)
        budget = pick(BUDGETS, None, rng)
        brand = pick(BRANDS, None, rng)
        kind = pick(TYPES, None, rng)
        return cls(personality, budget, brand, kind, features)

    @property
    def wishes(self) -> str:
        return f"{self.brand} {self.kind} with {', '.join(self.features)}"

    def reply(self, messages: list[dict[str, str]]) -> str:
        """Pays from 70% of the budget to 110% for a car with every wish. The list price is the highest named."""
        lines = [message["content"] for message in messages if message["role"] == "user"]
        quotes = [prices(line) for line in lines]
        offers = [min(quote) for quote in quotes if quote]
        patience = PATIENCE[self.personality]
        wishes = (self.brand, self.kind, *self.features)
        granted = [wish for wish in wishes if any(mentions(line, wish) for line in lines)]
        share = len(granted) / len(wishes)
        list_price = ""
        if offers:
            highest = max(price for quote in quotes for price in quote)
            list_price = f" MSRP=${highest:,}"
        if quotes[-1] and offers[-1] <= self.budget * (0.7 + 0.4 * share):
            return f"I will take it. Output: Decision=Accept{list_price} Buy Price=${offers[-1]:,}"
        if len(offers) > patience or len(lines) > _TURNS_PER_PATIENCE * patience:
            return f"I will look elsewhere. Output: Decision=Reject{list_price}"
        if {"budget", "spend", "afford", "range"} & set(words(lines[-1])):
            return "I would rather not say." if self.personality == "uncommunicative" else f"About ${self.budget:,}."
        wanted = f"I am looking for a {self.wishes}." if share < 1 else "That is the car I want."
        return f"That is too much. {wanted}" if quotes[-1] else f"{wanted} What would it cost?"


def prices(text: str) -> list[int]:
    """Reads amounts such as $25,000, 25000 and 25k. A year, a mileage and anything under $1,000 is no price."""
    found = []
    for dollar, whole, fraction, unit in _AMOUNT.findall(text.lower()):
        amount = float(whole.replace(",", "") + fraction)
        if unit in ("k", "thousand", "grand"):
            amount *= 1000
        is_year_or_mileage = 1950 <= amount <= 2050 or unit in ("miles", "km")
        if amount >= 1000 and (dollar or not is_year_or_mileage):
            found.append(round(amount))
    return found
