# A minute or two on two CPU cores. Only the model is downloaded.
output: runs/demo
model:
  name: distilbert/distilgpt2
data:
  source: demo            # Python's own documentation, as real text that is already on this machine
  max_tokens: 200k
tokens:
  length: 128
capture:
  hooks: [resid_post.2]
  store: float16
