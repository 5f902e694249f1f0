"""Prints the visible GPUs as JSON pairs of UUID and label, for whoever starts workers."""

import json
import sys

from moorage_workers.worker.discovery import DiscoveryError, visible_gpus

if __name__ == "__main__":
    try:
        print(json.dumps([(gpu.uuid, gpu.label) for gpu in visible_gpus()]))
    except DiscoveryError as error:
        sys.exit(str(error))
