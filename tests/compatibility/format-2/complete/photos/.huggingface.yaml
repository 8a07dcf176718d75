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
  - name: patches.positions.npy
    list: int32
  - name: image.positions.npy
    list: int32
  - name: patches.npy
    list:
      list: float32
  - name: image.npy
    list:
      list: float32
  - name: __key__
    dtype: string
  - name: __url__
    dtype: string
