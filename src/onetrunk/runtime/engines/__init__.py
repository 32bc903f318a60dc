"""The only place that knows one process from DDP from FSDP2 from DeepSpeed."""
