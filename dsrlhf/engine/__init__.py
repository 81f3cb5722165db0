"""DeepSpeed: launch, collectives, training steps and export."""
