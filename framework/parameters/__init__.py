"""Parameters as one flat vector: ComponentArray, its axes, and destructure."""
