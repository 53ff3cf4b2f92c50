"""Makes the CUDA engine take a schedule that its cost model would not."""

import math
from dataclasses import replace

from recurro.engines.cuda.contraction.bulk.costs import choose_blocking
from recurro.engines.cuda.contraction.bulk.schedule import candidates
from recurro.engines.cuda.recurrence import jobs
from recurro.engines.cuda.recurrence.emit import mailboxes
from recurro.engines.cuda.recurrence.schedule.schedule import Residence
from recurro.engines.cuda.recurrence.schedule.search import choose_schedule


def force(monkeypatch, in_l2=False, **wanted):
    """Makes the engine take the best schedule whose fields are as wanted."""

    def choose(kernel, cores, rows, context):
        schedule = choose_schedule(kernel, cores, rows, replace(context, choices=wanted))
        if in_l2:
            return replace(schedule, residence=tuple(Residence(0, 0) for _ in schedule.residence))
        return schedule

    monkeypatch.setattr(jobs, "choose_schedule", choose)
    monkeypatch.setattr(mailboxes, "_RINGS", (8,))  # so that a few steps go round one


def force_bulk(monkeypatch, **wanted):
    """Makes bulk products take the smallest tiles whose fields are as wanted, with few slots."""

    def choose(shape, target):
        offered = (x for x in candidates(shape, target) if all(getattr(x, k) == v for k, v in wanted.items()))
        smallest = min(offered, key=lambda x: x.rows * x.units, default=None)
        return replace(smallest, slots=3) if smallest else choose_blocking(shape, target)

    monkeypatch.setattr("recurro.engines.cuda.contraction.bulk.jobs.choose_blocking", choose)
    monkeypatch.setattr("recurro.engines.cuda.recurrence.schedule.launched.least_cycles", lambda *_: 0)
    monkeypatch.setattr("recurro.engines.cuda.contraction.bulk.jobs._WORTHWHILE", math.inf)
