# accelerate launch --config_file launch/accelerate/fsdp.yaml [--num_processes N] -m engine train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
