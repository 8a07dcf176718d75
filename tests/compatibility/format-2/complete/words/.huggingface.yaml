tags:
- distcap
- webdataset
- activations
- interpretability
configs:
- config_name: default
  data_files:
  - split: train
    path: shards/train-*.tar
dataset_info:
  features:
  - name: json
    dtype: json
  - name: tokens.npy
    list: int32
  - name: positions.npy
    list: int32
  - name: mask.npy
    list: bool
  - name: word.positions.npy
    list: int32
  - name: reply.npy
    list:
      list: float32
  - name: word.npy
    list:
      list: float16
  - name: peak.npy
    list:
      list: float32
  - name: latents.values.npy
    list:
      list: float32
  - name: latents.indices.npy
    list:
      list: int32
  - name: __key__
    dtype: string
  - name: __url__
    dtype: string
