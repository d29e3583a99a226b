"""Hides RLlib's warnings about how a model is built, which are no use once it is trained."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGERS = (
    # Every RLModule builds a deprecated RLModuleConfig, and RLlib's LSTM wrapper is deprecated.
    "ray._common.deprecation",
    # It announces RLLIB_TEST_NO_TF_IMPORT, which we set for PyTorch.
    "ray.rllib.utils.framework",
    # These advise on the constructor and the imports of a custom model.
    "ray.rllib.models.catalog",
    "ray.rllib.core.rl_module",
    "ray.rllib.core.rl_module.rl_module",
)


@contextmanager
def hidden() -> Iterator[None]:
    """Drop their warnings in the block. Errors, other loggers and Python's warnings still show."""

    # A filter, because importing Ray sets the levels of its loggers, and that may be in the block.
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    loggers = [logging.getLogger(name) for name in _LOGGERS]
    for logger in loggers:
        logger.addFilter(is_error)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_error)
