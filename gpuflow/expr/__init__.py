"""Expressions: parsed, brought to the form sum of f_k(t, point) M_k(point), and evaluated."""
