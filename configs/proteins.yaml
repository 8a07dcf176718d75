# For an SAE on proteins: ESM-2, with a row for each residue.
output: runs/proteins
model:
  name: facebook/esm2_t6_8M_UR50D
data:
  source: proteins.fasta
  keep: [id, description]    # from each record's header
tokens:
  length: 1024               # what the model was trained on, with its two special tokens
capture:
  hooks: [resid_post.3]
  positions: content
