#!/usr/bin/env python3
"""Train or evaluate a detectron2 model. See --help."""

from d2_ddp_guard.cli.train import main

if __name__ == "__main__":
    main()
