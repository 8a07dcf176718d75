output: complete/photos
model:
  name: vit
data:
  source: photos
  keep: label
  lanes: 2
capture:
  positions: content
  hooks:
    - {site: resid_post.1, name: patches}
    - {site: resid_post.2, name: image, positions: first}
