"""Parameters as one flat vector (ComponentArray and destructure), and the constraints of ``support=``."""
