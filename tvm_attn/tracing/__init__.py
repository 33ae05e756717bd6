"""Turns a user's score or mask function into a program, by calling it on symbolic values."""
