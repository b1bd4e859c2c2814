"""Puzzles whose answer lies in the order of their words. The splits share no thing, place or name."""

import gymnasium

WORDS = {
    "train": (
        "coin key ring book apple knife pen lamp hat rope map spoon clock shoe candle hammer bottle letter stone egg",
        "box bag drawer basket chest cupboard bucket trunk cellar attic garden kitchen garage closet barn tent",
        "Anna Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Mary Nick Olga Paul",
    ),
    "dev": (
        "brush flute lemon glove ticket mirror needle towel",
        "jar crate shed pantry wagon locker",
        "Rosa Sam Tina Victor Wendy Zoe",
    ),
    "test": (
        "feather medal onion whistle scarf compass pillow shovel",
        "barrel suitcase vault cave office wardrobe",
        "Alice Boris Diana Felix Helen Oscar",
    ),
}


def where(things, places, names):
    facts = [f"The {thing} is in the {place}." for thing, place in zip(things, places, strict=True)]
    return facts, f"Find the {things[0]}.", [f"open the {place}" for place in places]


def given(things, places, names):
    facts = [f"{names[1]} gave the {things[0]} to {names[0]}.", f"{names[0]} gave the {things[1]} to {names[1]}."]
    return facts, f"Who has the {things[0]} now?", [f"ask {name}" for name in names[:2]]


def carried(things, places, names):
    facts = [f"{name} holds the {thing}." for name, thing in zip(names[:2], things, strict=False)]
    facts += [f"{name} went to the {place}." for name, place in zip(names[:2], places, strict=False)]
    return facts, f"Where is the {things[0]}?", [f"search the {place}" for place in places[:2]]


PUZZLES = {"where": where, "given": given, "carried": carried}  # each returns the right action first


class WordOrder(gymnasium.Env):
    """One step, which pays 1 for the right action. The facts and the actions come in a random order."""

    observation_space = action_space = gymnasium.spaces.Text(500)

    def __init__(self, puzzle="where", split="train"):
        self.puzzle = PUZZLES[puzzle]
        self.words = [words.split() for words in WORDS[split]]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        shuffled = self.np_random.permutation
        facts, question, actions = self.puzzle(*(shuffled(words)[:3] for words in self.words))
        self.right = actions[0]
        return " ".join([*shuffled(facts), question]), {"valid_actions": shuffled(actions).tolist()}

    def step(self, action):
        return "Done.", float(action == self.right), True, False, {}


gymnasium.register("WordOrder-v0", WordOrder)
