"""One process, DDP, FSDP2 and ZeRO, behind one interface."""
