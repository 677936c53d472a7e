"""`find`: a search at every point of a sweep, all advancing in one batch."""
