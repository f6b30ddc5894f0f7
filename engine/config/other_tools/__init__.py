"""Translating the configs and flags of Axolotl, LLaMA-Factory, TRL and alpaca-lora."""
