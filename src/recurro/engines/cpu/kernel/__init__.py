"""The parts that every CPU kernel is written with, and the schedule and emitter of a map."""
