"""Matrix products that skip what their masks hide."""
