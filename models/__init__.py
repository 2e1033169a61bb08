"""One module per method. The config key `model_name` is the module's name."""
