"""Statistical models built on the decompositions."""
