"""Takes a calibration's measurements on a GPU, and keeps them in a folder of raw rows.

Microbenchmarks time one mechanism each, so that the fit can tell parameters apart. Whole cases then show how
the mechanisms add up. Rows are saved step by step, so that an interrupted calibration can resume.
"""
