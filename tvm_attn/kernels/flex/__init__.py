"""Score mods, mask mods and block masks."""
