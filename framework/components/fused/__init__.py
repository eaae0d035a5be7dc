"""The components of the fused iteration. Their data stays in tensors, so graphs can act, step, store and sample."""
