configs:
- config_name: default
  data_files: the-distcap-job-is-not-complete.tar
