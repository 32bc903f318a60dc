"""`onetrunk doctor`. Only its child processes import torch, which may be what is broken."""
