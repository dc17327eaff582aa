"""LoRA and LyCORIS adapters: from a file to the deltas that it adds to a model's layers."""
