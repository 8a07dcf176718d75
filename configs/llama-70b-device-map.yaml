# One model over several GPUs; llama-70b-layerwise.yaml keeps them busier.
# Blocks 0 to 60 are 106 GB, so each rank takes two 80 GB GPUs:
#   make shards CONFIG=configs/llama-70b-device-map.yaml RANKS=4     (on a node with 8)
# Only the blocks up to the last hook are loaded. Up to resid_post.40 (72 GB) they fit one GPU, and twice the
# ranks can work: RANKS=8 ARGS="capture.hooks=resid_post.40 run.device_map=null output=runs/llama-70b-resid-40"
# The model is gated: accept its licence on the Hub, and set HF_TOKEN. About 0.9 TB.
output: runs/llama-70b-resid-60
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
  device_map: auto
