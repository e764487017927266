"""Fast execution of models: thread pools, oneDNN kernels and data parallelism."""
