"""The command line, without the minutes that DeepSpeed spends building an optional CPU operator on first use."""

import deepspeed

from engine.cli.main import main

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

if __name__ == "__main__":
    main()
