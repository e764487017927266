"""Layer kernels on oneDNN, the CPU library that Paddle's x86 wheels include."""
