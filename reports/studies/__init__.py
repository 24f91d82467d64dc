"""What-if studies: reading one, evaluating its points, keeping the rows and finding what they show.

A study varies one case along *axes*, whose values are *levels*. The last axis is the strategy, and the others
are the *conditions*. A *point* has a level of every axis, and is a row of the output. A *place* has a level
of every condition, and its *contest* ranks the strategies there.

The output file is also the sweep's memory, so an interrupted sweep resumes with no other state.
"""
