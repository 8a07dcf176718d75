# A distcap job. As it stands it takes a minute or two on two CPU cores, and downloads only the model.
#
#   distcap plan job.yaml        check it and estimate its size
#   distcap generate job.yaml    run it here; run it again to finish what is missing
#   launch/submit.sh --tasks 8 job.yaml -- --gpus-per-node=4    run it as a SLURM array
#
# Any key can be overridden after the file's name, as in data.max_tokens=1M.

output: runs/demo               # a folder, or a URL such as s3://bucket/name

model:
  name: distilbert/distilgpt2   # a Hub id or a folder
  # dtype: bfloat16             # default: the checkpoint's own

data:
  source: demo                  # Python's documentation; or a Hub dataset, file, folder, glob or URL
  max_tokens: 200k              # leave it out to read the whole source
  # column: text                # needed when more than one column could be the text
  # keep: [label]               # columns to keep beside each sequence
  # validation_tokens: 10k      # a held-out split with no document of the training split

tokens:
  length: 128
  # mode: truncate              # one sequence a document; the default packs documents end to end

capture:
  hooks: [resid_post.2]         # `distcap sites MODEL` lists them; mlp_in.* and attn_out.0-3 work too
  store: float16                # or float32, bfloat16, int8, sign, topk:K
  # positions: last             # or all (the default), content, mean, assistant

# These may change between restarts. Above, any change but `output` or adding `on_bad_row: skip` makes another job.
run:
  take_over: true               # a rank that is done goes on with the shards of dead or slow ranks
  # device_map: auto            # spread a large model over each rank's GPUs
  # batch_tokens: 8192
