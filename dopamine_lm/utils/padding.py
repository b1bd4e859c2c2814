"""Pads sequences to a few fixed lengths, because each new shape is compiled again."""

PADDING = -1  # the token id or row index of a padded position


def bucket(size: int, smallest: int) -> int:
    """Rounds a size up to a power of two."""
    return 1 << (max(size, smallest) - 1).bit_length()


def close_bucket(size: int) -> int:
    """Rounds a length up to 16, 24, 32, 48, 64, 96 and so on, where padding costs more than compiling."""
    power = bucket(size, 16)
    return power * 3 // 4 if 16 < size <= power * 3 // 4 else power
