# A language model as a compressor of gradients: `distcap stats runs/gradients` gives its bits per byte.
output: runs/gradients
model:
  name: distilbert/distilgpt2
data:
  source: examples/data/gradients.safetensors   # written by examples/data/make_gradients.py
  kind: bytes
  shuffle: false
  bytes:
    chunk: 512
    codec: hex
    preprocess: ["clip:1.0"]
tokens:
  length: 512
capture:
  hooks: [loss]
