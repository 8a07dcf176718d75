# A probing set: the class token of each image at every block, with its folder's name as the label.
output: runs/images
model:
  name: facebook/dinov2-small
data:
  source: photos/         # photos/cat/1.jpg, photos/dog/2.png, ...
  keep: label
capture:
  hooks: ["resid_post.*"]
  positions: first        # content gives the 256 patches instead
