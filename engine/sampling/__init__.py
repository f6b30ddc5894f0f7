"""The sampler behind `model.generate`. It runs the decoder that trains, with a cache in the activations' place."""
