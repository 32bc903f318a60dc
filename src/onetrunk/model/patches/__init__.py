"""Every change that onetrunk makes to a model or to a library.

`train` makes them to a stand-in for a model that it is given (`training/guest.py`).

For a run, and undone when it ends (`undo`):

    modules           No dropout; a fused GELU and LoRA sum, T5's bias without a copy, an fp32 head
    mixed_precision   Experts that multiply in 16 bits. Autocast stays, as the rounded weights do
    experts           Adapters on experts, without a second copy of those
    token_rows        Trainable rows of an embedding or a head, without a copy of the table
    library_kernels   Plain torch in place of a kernel that fails its check

For one pass or one load:

    reroute           Modules that are skipped, trimmed to some positions, or checkpointed
    output_layer      Gradients of the vocabulary's size, added straight to their sum
    sampling_copy     Merged adapters, and weights laid out for a CPU's products
    long_rope         LongRoPE's factors, chosen for each row
    attention         Attention within the rows of a pack, and less work in a CPU's
    compiling         `torch.compile` for feed-forward layers and norms
    libraries         Switches that torch, transformers and bitsandbytes lack, or set otherwise
"""
