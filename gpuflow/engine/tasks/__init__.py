"""Running one task: its batches, its lines, and what happens when it fails."""
