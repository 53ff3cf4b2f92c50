"""Runs a function eagerly and through the back end of `torch.compile`, and compares all that it does."""

import copy
import logging
import re
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from recurro.torch.backend import reports


class Log(NamedTuple):
    #: The steps of each loop that became a scan.
    scans: list[int]
    warnings: list[str]


@contextmanager
def logged():
    log, logger = Log([], []), logging.getLogger("recurro")

    class Listener(logging.Handler):
        def emit(self, record):
            if found := re.search(r"one scan of (\d+) steps", record.getMessage()):
                log.scans.append(int(found[1]))
            elif record.levelno >= logging.WARNING:
                log.warnings.append(record.getMessage())

    listener, level = Listener(), logger.level
    reports.report_left.cache_clear()
    logger.addHandler(listener)
    logger.setLevel(logging.INFO)
    try:
        yield log
    finally:
        logger.removeHandler(listener)
        logger.setLevel(level)


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, backend="recurro", **options)


def observed(function, inputs):
    """The results, the inputs afterwards, and the gradients of a sum with fixed random weights."""
    inputs = tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)
    weights = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    leaves = [x for x in (*tree_leaves(inputs), *weights) if torch.is_tensor(x) and x.requires_grad]
    results = [x for x in tree_leaves(function(*inputs)) if torch.is_tensor(x)]
    tracked, draw = [y for y in results if y.requires_grad], torch.Generator().manual_seed(0)
    seeds = [torch.randn(y.shape, generator=draw).to(y) for y in tracked]
    gradients = torch.autograd.grad(tracked, leaves, seeds, materialize_grads=True) if tracked else ()
    buffers = list(function.buffers()) if isinstance(function, torch.nn.Module) else []
    return {
        "results": results,
        "requires_grad": [y.requires_grad for y in results],
        "inputs": tree_leaves(inputs),
        "buffers": buffers,
        "gradients": gradients,
    }


def check(function, *inputs, fast=None, tolerance=2e-5):
    """Requires the same of both, and gives what the back end logged."""
    fast = compiled(copy.deepcopy(function)) if fast is None else fast
    with logged() as log:
        got = observed(fast, inputs)
    torch.testing.assert_close(got, observed(function, inputs), rtol=tolerance, atol=tolerance)
    return log
