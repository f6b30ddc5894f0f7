# accelerate launch --config_file launch/accelerate/zero3.yaml [--num_processes N] -m engine train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
