# A large mixture of experts, a layer at a time, with a rank on each GPU of 40 GB or more:
#   make shards CONFIG=configs/qwen3-235b-layerwise.yaml RANKS=8
# A block is 5 GB, and blocks 0 to 46 are 234 GB. A token uses 8 of 128 experts, so there is little arithmetic to
# hide a load behind: use nodes whose memory holds those files. About 0.5 TB.
output: runs/qwen3-235b-layerwise
model:
  name: Qwen/Qwen3-235B-A22B
data:
  source: allenai/c4
  config: en
  max_tokens: 100M
capture:
  hooks:
    - {site: resid_post.46, store: int8}
    - router.46
run:
  take_over: true
  layerwise: true
