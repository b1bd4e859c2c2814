"""The encoders and heads that Q-networks are made of."""
