"""One small set of ops, run by native C on a CPU or by reference PyTorch on any device."""
