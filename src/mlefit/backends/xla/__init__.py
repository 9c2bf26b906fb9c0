"""The backend that compiles with XLA, for CPU and GPU."""
