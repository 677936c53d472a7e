"""The harmonics of an operator between Floquet modes, and the rates that follow from them.

With P_ab(t) = ⟨Φ_a(t)|O(t)|Φ_b(t)⟩, the harmonics are X[k, a, b] = (1/T) ∫ exp(-ikωt) P_ab(t) dt.
Times are fractions of the period here, and samples of P are laid out as (points, a, time, b).
"""
