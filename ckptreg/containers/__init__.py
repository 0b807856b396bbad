"""Byte layouts that formats share: pickle, zip, torch.save, safetensors and DCP."""
