"""The agent that scores listed actions from the tokens of the state and of each action."""
