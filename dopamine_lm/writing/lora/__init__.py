"""Tunes the model's own weights, through LoRA adapters. A step is a whole turn."""
