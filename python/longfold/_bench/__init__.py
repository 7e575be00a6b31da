"""Times Longfold's kernels beside their peers. docs/performance.md gives the method."""
