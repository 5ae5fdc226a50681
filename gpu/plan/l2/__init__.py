"""L2 persistence as data: the schemes to try, and the verdict from their trials."""
