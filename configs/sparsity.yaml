# What examples/sparsity_predictor.py learns from: an MLP's input, and one bit for each of its neurons.
output: runs/sparsity
model:
  name: distilbert/distilgpt2
data:
  source: demo
  max_tokens: 100k
  validation_tokens: 10k
tokens:
  length: 128
capture:
  hooks:
    - {site: mlp_in.2, store: float16}
    - {site: mlp_gate.2, store: sign}
  positions: content
