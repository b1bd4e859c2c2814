"""Three problems in the units that their owners would use. Each has a simple rule to compare with, and to log.

python benchmarks/own_units.py prints what the rules earn.
"""

import statistics

import gymnasium
import numpy as np
from gymnasium import spaces

MEAN_DEMAND = (400, 400, 450, 500, 700, 900, 300)


class Inventory(gymnasium.Env):
    """Lost sales, a lead time of two days and a weekly pattern. Stock is in pieces, and profit in dollars."""

    observation_space = spaces.Box(0, np.array([5000, 1500, 1500, 6], np.float32))
    action_space = spaces.Discrete(11)  # lots of 150

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = int(self.np_random.integers(500, 1500))
        self.on_order = [450, 450]
        self.day = int(self.np_random.integers(7))
        return self._observation(), {}

    def step(self, action):
        order = 150 * int(action)
        self.stock = min(5000, self.stock + self.on_order[0])
        self.on_order = [self.on_order[1], order]
        sold = min(int(self.np_random.gamma(9, MEAN_DEMAND[self.day] / 9)), self.stock)
        self.stock -= sold
        self.day = (self.day + 1) % 7
        profit = 2.0 * sold - order - 0.1 * self.stock - 100 * (order > 0)
        return self._observation(), profit, False, False, {}

    def scripted_action(self):
        """A mediocre rule: it orders every day, up to a fixed level."""
        return int(np.clip(round((1950 - self.stock - sum(self.on_order)) / 150), 0, 10))

    def _observation(self):
        return np.array([self.stock, *self.on_order, self.day], np.float32)


class Incubator(gymnasium.Env):
    """Holds a sample at 310 K, at four levels of heat, for 200 minutes.

    It reads kelvin inside and outside, the air's pressure in pascals, which does not matter, and the price of a joule.
    It pays for energy and for spoilage, which are fractions of a cent.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside = self.np_random.uniform(306, 312)
        self.outside = self.np_random.uniform(288, 300)
        self.price = self.np_random.uniform(2e-8, 8e-8)
        return self._observation(), {}

    def step(self, action):
        joules = 1200.0 * action
        self.outside += self.np_random.normal(0, 0.1)
        self.inside += joules / 2500 + 0.05 * (self.outside - self.inside) + self.np_random.normal(0, 0.05)
        cost = self.price * joules + 1e-4 * abs(self.inside - 310)
        return self._observation(), -cost, False, False, {}

    def scripted_action(self):
        """A thermostat."""
        return 3 if self.inside < 310 else 0

    def _observation(self):
        return np.array([self.inside, self.outside, self.np_random.normal(101_325, 300), self.price], np.float32)


class Bearing(gymnasium.Env):
    """Runs a machine for up to 120 weeks, at half load or full, or replaces its bearing. A seizure ends the machine.

    It reads the bearing's age in seconds, a noisy vibration in metres, and the machine's serial number, which never
    changes. It earns yen.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wear = 0.0
        self.weeks = 0
        return self._observation(), {}

    def step(self, action):
        if action == 2:
            self.wear = 0.0
            self.weeks = 0
            return self._observation(), -6e6, False, False, {}
        self.wear += self.np_random.exponential((0.03, 0.08)[action])
        self.weeks += 1
        has_seized = self.wear > 1
        return self._observation(), -2e7 if has_seized else (1e6, 2e6)[action], has_seized, False, {}

    def scripted_action(self):
        """Full load, and a new bearing on a schedule."""
        return 2 if self.weeks >= 6 else 1

    def _observation(self):
        vibration = 2e-6 * (1 + 4 * self.wear + self.np_random.normal(0, 0.1))
        return np.array([604_800 * self.weeks, vibration, 48_151_623], np.float32)


gymnasium.register("Inventory-v0", Inventory, max_episode_steps=100)
gymnasium.register("Incubator-v0", Incubator, max_episode_steps=200)
gymnasium.register("Bearing-v0", Bearing, max_episode_steps=120)


def mean_return(name, rule, episodes=1000):
    env = gymnasium.make(name, disable_env_checker=True)
    returns = []
    for seed in range(episodes):
        env.reset(seed=seed)
        env.action_space.seed(seed)
        total = 0.0
        has_ended = False
        while not has_ended:
            _, reward, terminated, truncated, _ = env.step(rule(env))
            total += reward
            has_ended = terminated or truncated
        returns.append(total)
    return statistics.fmean(returns)


if __name__ == "__main__":
    for name in ("Inventory-v0", "Incubator-v0", "Bearing-v0"):
        at_random = mean_return(name, lambda env: env.action_space.sample())
        by_rule = mean_return(name, lambda env: env.unwrapped.scripted_action())
        print(f"{name}: {at_random:.5g} at random, {by_rule:.5g} by its rule")
