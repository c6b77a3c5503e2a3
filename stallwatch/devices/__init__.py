"""What GPUs, ports, kernel logs and NCCL say, and what of it is a fault. Pure: readings and times in, faults out."""
