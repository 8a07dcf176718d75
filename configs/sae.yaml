# The rows that examples/topk_sae.py trains on. It streams them; `distcap generate` would store them.
output: runs/sae-rows
model:
  name: distilbert/distilgpt2
data:
  source: demo
  max_tokens: 150k
  validation_tokens: 8k
tokens:
  length: 128
capture:
  hooks: [resid_post.2]
  positions: content      # BOS's row is many times larger than the rest, and a splice leaves it alone
  store: float16
