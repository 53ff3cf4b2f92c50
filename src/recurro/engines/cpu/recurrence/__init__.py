"""Schedules and writes recurrences."""
