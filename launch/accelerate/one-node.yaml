# accelerate launch --config_file launch/accelerate/one-node.yaml -m distcap.generate job.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU   # also on CPUs, where any other type starts a single process
num_processes: 2              # ranks: one for each GPU, or fewer with run.device_map=auto
num_machines: 1
machine_rank: 0
main_process_port: 0          # any free port
gpu_ids: all
mixed_precision: "no"         # the job's model.dtype sets the precision
use_cpu: false
