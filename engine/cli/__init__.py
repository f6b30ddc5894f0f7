"""One file a command. Modules here import torch late, so that help and typing errors are instant."""
