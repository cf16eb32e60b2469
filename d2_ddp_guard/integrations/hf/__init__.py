"""Guards the Hugging Face `Trainer`."""
