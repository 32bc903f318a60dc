"""The files of Accelerate and DeepSpeed."""
