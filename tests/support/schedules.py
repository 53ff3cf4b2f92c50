"""Makes the CUDA engine take a schedule that its cost model would not."""

from dataclasses import replace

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
