"""Silences transformers while it loads a model."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides its long warnings about tensors that we do not use. We check for missing ones ourselves."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The initializer .* is unseeded")  # T5's, whose values the file replaces
            yield
    finally:
        logging.set_verbosity(verbosity)
