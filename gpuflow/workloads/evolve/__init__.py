"""`workflow: evolve`: a state carried through many periods."""
