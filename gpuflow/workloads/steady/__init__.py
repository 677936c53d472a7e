"""`workflow: steady`: the state that an open system settles in."""
