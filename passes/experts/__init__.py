"""Mixtures of experts become `com.microsoft.MoE`. One element of the output is read back to the tokens and weights."""
