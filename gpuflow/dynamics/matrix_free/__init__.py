"""Systems of which only vectors fit: states are carried through a period, and no U is formed.

States are rows here, (points, columns, n), so that each lies in one piece in memory. Whatever is
small, such as amplitudes and the plan of the steps, is worked out on the host.
"""
