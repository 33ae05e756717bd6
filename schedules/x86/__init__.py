"""CPU schedules: the x86 tiers, and `generic` for any CPU that LLVM targets."""
