"""Describes the hardware as a System, which has a section of parameters for each part.

Each file holds one part's parameters and the formulas on them. The simulator and the analytical model both
call these formulas, so the two differ only in how they schedule work. The formulas accept arrays, which lets
the analytical model evaluate many systems in one call.
"""
