# Residuals for a sparse autoencoder, straight to S3. About 2.3 TB.
# The model is gated: accept its licence on the Hub, and set HF_TOKEN. Put your own bucket in `output`.
output: s3://my-bucket/gemma-2-2b-resid-12
model:
  name: google/gemma-2-2b
  dtype: bfloat16       # the checkpoint is float32, which would double the output
  attention: eager      # sdpa lacks Gemma 2's soft cap; flash_attention_2 has it, and is faster
data:
  source: HuggingFaceFW/fineweb
  config: sample-10BT
  max_tokens: 500M
  validation_tokens: 1M
tokens:
  length: 1024
capture:
  hooks: [resid_post.12]
run:
  take_over: true
