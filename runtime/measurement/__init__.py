"""Times, checks and traces runs.

Every strategy goes through the same stopwatch and the same check, so their times can be compared.
"""
