"""Matrix decompositions and estimators."""
