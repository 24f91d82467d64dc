"""Functions that draw on a Matplotlib figure which they are given.

Only `canvas` imports Matplotlib, which is slow to load, so a report that is only printed never waits for it.
`canvas` also adds the heading that lets a figure stand alone.
"""
