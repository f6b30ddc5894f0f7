"""All that is particular to a model family. No code outside this folder names one."""
