"""Searches for the fastest schedules. `measure`, `trials` and `problems` need only the runtime."""
