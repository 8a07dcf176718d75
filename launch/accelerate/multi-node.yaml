# On each node, with its own number from 0:
# accelerate launch --config_file launch/accelerate/multi-node.yaml \
#   --main_process_ip FIRST_NODE --machine_rank NUMBER -m distcap.generate job.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU   # also on CPUs, where any other type starts a single process
num_processes: 16             # ranks on all nodes together
num_machines: 2
machine_rank: 0
main_process_port: 29500      # only the launchers meet here; ranks never talk to each other
rdzv_backend: static
same_network: true
gpu_ids: all
mixed_precision: "no"         # the job's model.dtype sets the precision
use_cpu: false
