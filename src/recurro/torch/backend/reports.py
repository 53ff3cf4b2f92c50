"""Logs which loops the back end has taken, and why it has left others to torch."""

import functools
import logging

from recurro.frontends.torch.lines import Line

LOG = logging.getLogger("recurro")


def report_taken(line: Line, steps: int) -> None:
    LOG.info("recurro: the loop at %s:%d runs as one scan of %d steps", line.path, line.number, steps)


@functools.lru_cache(1024)
def report_left(line: Line, reason: str) -> None:
    """It says so once, however often the loop is compiled."""
    LOG.warning("recurro: torch runs %s:%d step by step: %s", line.path, line.number, reason)
