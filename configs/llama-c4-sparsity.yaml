# Training data for sparsity predictors: what each MLP is given, and which of its gates open.
# The model is gated: accept its licence on the Hub, and set HF_TOKEN. About 2 TB.
output: runs/llama-c4-sparsity
model:
  name: meta-llama/Llama-3.2-3B
data:
  source: allenai/c4
  config: en
  max_tokens: 10M
  validation_tokens: 200k
tokens:
  mode: truncate
  length: 512
capture:
  hooks: ["mlp_in.*", {site: "mlp_gate.*", store: sign}]
  positions: content
run:
  take_over: true
