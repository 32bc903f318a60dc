"""What Accelerate and DeepSpeed files ask for, squared with the config."""
