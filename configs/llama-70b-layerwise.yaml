# A 70B model on 24 GB cards, a layer at a time. Every GPU is a rank:
#   make shards CONFIG=configs/llama-70b-layerwise.yaml RANKS=8
# Each holds 7 GB of weights, and up to 12 GB of residuals for a sweep. Blocks 0 to 60 are 106 GB: with that much
# spare memory a node reads them from disk once, and otherwise once a sweep.
# The model is gated: accept its licence on the Hub, and set HF_TOKEN. About 0.9 TB.
output: runs/llama-70b-layerwise
model:
  name: meta-llama/Llama-3.1-70B
data:
  source: allenai/c4
  config: en
  max_tokens: 100M
capture:
  hooks: [resid_post.60]
  store: int8
run:
  take_over: true
  layerwise: true
