"""The exit statuses that every command shares, beside 0 for success."""

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130
