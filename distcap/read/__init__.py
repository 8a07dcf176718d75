"""`distcap.load`: the Activations that it returns, and their sampler."""
