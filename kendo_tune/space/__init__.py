"""Search spaces and their array encodings, independent of Ray.

A *point* is one config as a float row with an entry per parameter: a numeric value, a choice's
option index, or NaN if the parameter is inactive or unknown. `P` is the number of parameters.
"""
