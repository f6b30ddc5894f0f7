"""The fused path: our own layers, for the families in engine/families/."""
