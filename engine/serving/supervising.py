"""The process between an `Endpoint` and its server. It outlives a killed caller just long enough to clear up."""

import json
import shutil
import sys

from pretrain_engine.launch.supervisor import supervise

if __name__ == "__main__":
    command, variables, parent, scratch = json.load(sys.stdin)
    try:
        ending = supervise(command, parent, variables)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    sys.exit(ending and f"The server failed: {ending}.")
