"""Improves a plan with HiGHS, and bounds it. Importing any module here needs the extra `solver`.

neighbourhoods.py   turns some nodes of a draft into a `Packing`, and its solution into moves
packing.py          solves that: a linear program over the ways to fill one node
patterns.py         finds the ways that are worth adding to that program
"""
