"""Pads sequences to a few fixed lengths, because each new shape is compiled again."""

PADDING = -1  # the token id or row index of a padded position


def bucket(size: int, smallest: int) -> int:
    """Rounds a size up to a power of two."""
    return 1 << (max(size, smallest) - 1).bit_length()
