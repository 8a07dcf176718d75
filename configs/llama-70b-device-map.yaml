# A model that is larger than one GPU. Blocks 0 to 40 are 72 GB, so give each rank two 80 GB GPUs:
#   make shards CONFIG=configs/llama-70b-device-map.yaml RANKS=4     (on a node with 8)
# The model is gated: accept its licence on the Hub, and set HF_TOKEN. About 0.9 TB.
output: runs/llama-70b-resid-40
model:
  name: meta-llama/Llama-3.1-70B
data:
  source: allenai/c4
  config: en
  max_tokens: 100M
capture:
  hooks: [resid_post.40]
  store: int8
run:
  device_map: auto
