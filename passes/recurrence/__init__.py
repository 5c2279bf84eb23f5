"""The gated delta rule, however it was exported, as GatedDeltaNet; and the ops that surround it."""
