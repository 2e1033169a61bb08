"""What all learners share. It imports only `backbone` and `utils.system`.

Each subpackage imports only those listed after it: learner, training, checkpoint, loader, settings.
"""
