"""The shapes, rivals and clocks of `divid bench`, which the repository's benchmarks share."""
