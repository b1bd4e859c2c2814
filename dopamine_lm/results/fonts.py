"""Finds installed fonts for characters that Matplotlib's default font lacks, such as Chinese ones."""

import contextlib

import matplotlib
from matplotlib import font_manager


def families_for(text: str) -> tuple[list[str], set[str]]:
    """Returns font families to fall back through, and the characters that none of them has."""
    families = list(matplotlib.rcParams["font.family"])
    default_font = font_manager.findfont(font_manager.FontProperties())
    missing = _lacking(default_font, set(text) - {"\n"})
    if not missing:
        return families, missing
    for path in sorted(font_manager.findSystemFonts()):
        with contextlib.suppress(OSError, RuntimeError, NotImplementedError):  # a bitmap font, or a damaged one
            remaining = _lacking(path, missing)
            if remaining < missing:
                font_manager.fontManager.addfont(path)  # Matplotlib's font cache may predate the font
                families.append(font_manager.get_font(path).family_name)
                missing = remaining
        if not missing:
            break
    return families, missing


def _lacking(font_file: str, characters: set[str]) -> set[str]:
    present = font_manager.get_font(font_file).get_charmap()
    return {character for character in characters if ord(character) not in present}
