"""What yacs configs, LazyConfigs and built models say."""
