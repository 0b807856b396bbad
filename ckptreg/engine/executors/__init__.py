"""The places where steps run. `ckptreg.engine.executor` has their interface."""
