"""Rounding with error feedback (the GPTQ family), with the scale search inside the loop.

With H = M D Mᵀ and M unit upper triangular, a row's loss e H eᵀ is the sum over columns of
D[j] (e[j] + Σ_{i<j} e[i] M[i, j])². So column j aims at its weight plus the earlier errors times M.
Every candidate scale of a group is tried with that feedback, and judged by this true loss.
"""
