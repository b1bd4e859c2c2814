"""Pretrained models that read images: their preprocessing, and their place in front of replay."""
