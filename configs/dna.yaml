# A convolutional network over one-hot DNA. `python -m examples.dna` makes its inputs, then runs this job.
output: runs/dna
model:
  loader: examples.dna:load_network
  kwargs: {weights: runs/dna-inputs/network.pt}
data:
  source: runs/dna-inputs/sequences.npy    # uint8 [sequences, 4 bases, 200 positions]
  kind: arrays
  shuffle: false
capture:
  hooks:
    - {module: motifs, channels_first: true}     # 193 rows a sequence
    - {module: context, channels_first: true}    # 22 rows a sequence
