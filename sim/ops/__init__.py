"""The operations that a Plan is made of, each with its tiles, its regions and its cost."""
