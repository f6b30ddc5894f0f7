# accelerate launch --config_file launch/accelerate/ddp.yaml [--num_processes N] -m engine train CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
