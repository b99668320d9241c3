"""Stands for another module of the user's program."""

import numpy as np

SCALE = 2.0


def scaled_pair(x):
    pair = np.zeros(2)
    pair[0] = SCALE * x.sum()
    return pair
