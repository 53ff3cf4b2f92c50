"""Brings a recurrence into the forms that the schedules take."""
