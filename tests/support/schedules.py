"""Makes the CUDA engine take a schedule that its cost model would not."""

import math
from dataclasses import replace

from recurro.engines.cuda.contraction.bulk.costs import choose_blocking
from recurro.engines.cuda.contraction.bulk.schedule import candidates
from recurro.engines.cuda.recurrence import jobs
from recurro.engines.cuda.recurrence.choice import choose_schedule
from recurro.engines.cuda.recurrence.emit import mailboxes
from recurro.engines.cuda.recurrence.registers.schedule import Choice, ranked_choices
from recurro.engines.cuda.recurrence.schedule import wide
from recurro.engines.cuda.recurrence.schedule.schedule import Residence


def force(monkeypatch, in_l2=False, in_shared=False, **wanted):
    """Makes the engine take the best schedule whose fields are as wanted. By default it is a plain one."""
    wanted |= {name: False for name in ("feeds", "has_couriers") if name not in wanted}

    def choose(layer, part, rows, context):
        schedule = choose_schedule(layer, part, rows, replace(context, choices=wanted))
        if in_l2:
            return replace(schedule, residence=tuple(Residence(0, 0) for _ in schedule.residence))
        if in_shared:
            return replace(schedule, residence=tuple(Residence(0, sum(x)) for x in schedule.residence))
        return schedule

    monkeypatch.setattr(jobs, "choose_schedule", choose)
    monkeypatch.setattr(jobs, "scan_jobs", lambda *_: None)
    monkeypatch.setattr(wide, "_BUSY", 0)  # so that a few rows can have wide tiles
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


def force_scan(monkeypatch, chunks=1, **wanted):
    """Makes register scans take the best schedule whose fields are as wanted, and `chunks` at any length."""

    def ranked(scan, summary, target):
        found = (x for x in ranked_choices(scan, summary, target) if x.chunks == 1)
        fields = {name: value for name, value in wanted.items() if name != "batch"}
        best = next(x.schedule for x in found if all(getattr(x.schedule, k) == v for k, v in fields.items()))
        return [Choice(replace(best, **wanted), n, 1e9 * (n == 1)) for n in (chunks, 1)]

    monkeypatch.setattr("recurro.engines.cuda.recurrence.registers.jobs.ranked_choices", ranked)
    monkeypatch.setattr("recurro.engines.cuda.recurrence.registers.jobs._SHORTEST", 2)
