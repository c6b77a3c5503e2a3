"""Small experiments on CUDA, without Stallwatch. Each returns what it saw, and the tests judge it."""
