"""What may be shared: the evidence, its manifest and its check. Nothing here imports PyTorch."""
